"""`compare`: from rows and data to a folder of runs and one table."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch

from torchcaps import files
from torchcaps.checkpoint.folder import holds_run, locked
from torchcaps.checkpoint.record import read_record as read_run_record
from torchcaps.comparison.design import Design, Trial, make_design
from torchcaps.comparison.folder import read_record, register, write_results
from torchcaps.comparison.held_out import SCORES, held_out_scores
from torchcaps.comparison.metrics import Metric, chosen_metric
from torchcaps.comparison.results import Outcome, summarise
from torchcaps.comparison.rows import ResolvedRow, Row, equal_settings, resolve_rows
from torchcaps.comparison.warm_up import warm_up
from torchcaps.devices import choose_device, host_by_default
from torchcaps.errors import TorchcapsError
from torchcaps.messages import notice, warn
from torchcaps.settings import Count, CountOrZero, as_json, checked, flattened, merged
from torchcaps.training import TrainingOptions, train
from torchcaps.training.recipe_files import recorded_recipe
from torchcaps.training.system import checked_machine

# The other options reach a training through its row and its data.
_AS_GIVEN = ("device", "precision", "backend", "checkpoint_seconds", "progress")


@host_by_default()
def compare(
    models: Sequence[str | Row | tuple[str, Mapping[str, Any]]],
    data: Any,
    *,
    out: files.PathLike,
    seeds: int = 1,
    folds: int | None = None,
    seed: int = 0,
    metric: Metric | None = None,
    **keywords: Any,
) -> dict[str, Any]:
    """Trains each row on the same splits for the same length, and scores it on held-out cases.

    The same call continues after an interruption, also with other rows or more seeds. A row whose
    network or backbone has changed is trained anew. One whose training fails gets a warning and an
    `error`, and the others go on.

    Args:
        models: The rows: names, pairs (name, settings) or `Row`s. The first is the reference.
        data: Anything that `torchcaps.data.load_data` reads.
        out: The folder for the runs, and for the result as JSON, CSV and HTML.
        seeds: How many times everything is repeated.
        folds: Cross-validate over this many folds of the training data. Without it, the test
            split is scored, or a fifth of data that has none.
        seed: The first seed; the others count up from it.
        metric: What the verdicts judge by: "accuracy", "balanced-accuracy" or "roc-auc". By default
            accuracy, or balanced accuracy if a class has over 4/3 times the cases of another.
        **keywords: Any of `torchcaps.training.TrainingOptions` and `torchcaps.data.DataOptions`,
            for every row. `epochs` is by default the most that any row's recipe asks for. Each of
            the `options` goes to the rows whose model has it, and so do `backbone` and `unfreeze`.

    Returns:
        Plain JSON values. Each of `rows` has `model`, `accuracy`, `accuracy_interval`,
        `balanced_accuracy`, `collapsed`, `parameters`, `seconds` and `runs`; after the first, also
        the `difference` in the figure that `metric` names, `difference_interval` and `verdict`.
        `notes` says in words how they came about.

    Raises:
        TorchcapsError: A row or the data cannot be used, or `out` holds something else.

    Examples:
        >>> import tempfile
        >>> images, labels = torch.rand(40, 1, 12, 12), torch.arange(40) % 2
        >>> images[labels == 1] *= 0.2
        >>> rows = [("cnn", {"stem_channels": 4}), ("cnn", {"stem_channels": 6})]
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     result = compare(rows, (images, labels), out=folder, folds=2, epochs=16,
        ...                      progress=False)
        >>> result["count"], [row["model"] for row in result["rows"]]
        (40, ['cnn:stem_channels=4', 'cnn:stem_channels=6'])
    """
    folder, seed = Path(out), checked("seed", CountOrZero, seed)
    count = checked("seeds", Annotated[Count, ("at_most", 1000)], seeds)
    folds = checked("folds", Annotated[int, ("at_least", 2)] | None, folds)
    metric = checked("metric", Metric | None, metric)
    options = TrainingOptions.of(keywords)
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise TorchcapsError("a comparison runs in one process: start it without torchrun")
    # Now, so that a slip does not fail every row.
    checked_machine(choose_device(options.device), options.precision, options.backend)
    rows = resolve_rows(models, options.recipe, options.overrides())
    request = {"seed": seed, "folds": folds, "recipe": recorded_recipe(options.recipe)}
    request = as_json(request | options.overrides())
    read_record(folder, request)  # Before the data is read, which can take minutes.

    every_seed = list(range(seed, seed + count))
    designs = _designs(rows, data, options.data_options, every_seed, folds, folder)
    judged = chosen_metric(metric, designs[0])
    equal = equal_settings(rows, [design.trials[0] for design in designs], options.backend)
    outcomes = [
        Outcome(row.given(equal), each, judged) for row, each in zip(rows, designs, strict=True)
    ]
    with locked(folder):
        _train_all(outcomes, register(folder, request, outcomes), options)
        result = summarise(outcomes, equal)
        write_results(folder, result, outcomes)
    return result


def _designs(
    rows: Sequence[ResolvedRow],
    source: Any,
    options: Mapping[str, Any],
    seeds: list[int],
    folds: int | None,
    folder: Path,
) -> list[Design]:
    """Each row's. The data is read once for each size and fit, which do not change its folds."""
    made: dict[str, Design] = {}
    for row in rows:
        if (key := repr(row.data_options)) not in made:
            made[key] = make_design(source, {**options, **row.data_options}, seeds, folds, folder)
    first, *others = made.values()
    if not all(torch.equal(first.cases.labels, other.cases.labels) for other in others):
        raise TorchcapsError(f"{first.data.source} gives other cases at another image_size or fit")
    return [made[repr(row.data_options)] for row in rows]


def _train_all(
    outcomes: Sequence[Outcome], places: Sequence[Path], options: TrainingOptions
) -> None:
    """Trial by trial, so that a change in the machine's load meets all rows alike."""
    design = outcomes[0].design
    for line in [*design.data.summary, *filter(None, [design.remark])]:
        notice("%s", line)
    jobs = [
        (outcome, outcome.design.trials[index], place)
        for index in range(len(design.trials))
        for outcome, place in zip(outcomes, places, strict=True)
    ]
    for number, (outcome, trial, place) in enumerate(jobs, start=1):
        if outcome.error is None:
            notice("Run %d of %d: %s, %s.", number, len(jobs), outcome.row.name, trial.name)
            _attempt(outcome, trial, place / trial.name, options)


def _settings(outcome: Outcome, folder: Path) -> dict[str, Any]:
    """A run that began when the row's defaults were torchcaps's own did not ask for them."""
    defaults = outcome.defaults
    if defaults and holds_run(folder):
        asked = flattened(read_run_record(folder).training["request"])
        defaults = {key: value for key, value in defaults.items() if key in asked}
    return merged(defaults, outcome.row.settings)


def _attempt(outcome: Outcome, trial: Trial, folder: Path, options: TrainingOptions) -> None:
    """Trains or continues one run and scores it, or notes why that failed."""
    row = outcome.row
    assert trial.data.test is not None
    if not outcome.is_warm and not (folder / SCORES).exists():
        outcome.is_warm = True
        with suppress(Exception):  # The training meets the same failure, and says more about it.
            warm_up(row.plan(trial, options.backend), options)
    try:
        run = train(
            row.model,
            replace(trial.data, summary=()),
            out=folder,
            recipe=row.recipe,
            settings=_settings(outcome, folder),
            seed=trial.seed,
            resume=True,
            **{name: getattr(options, name) for name in _AS_GIVEN},
        )
        scores, outcome.parameters = held_out_scores(
            run, trial.data.test, options.device, options.backend, progress=options.progress
        )
        outcome.add(trial, run, scores)
    except BrokenPipeError:
        raise
    except Exception as error:  # A user's own network may raise anything.
        kind = "" if isinstance(error, TorchcapsError) else f"{type(error).__name__}: "
        cause = str(error).replace("add --resume", "repeat the command")  # It always resumes.
        outcome.error = f"in {trial.name}: {kind}{cause}"
        warn(f"{row.name} failed {outcome.error}")
