"""`compare`: from rows and data to a folder of runs and one table."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch

from torchcaps import files
from torchcaps.checkpoint.folder import locked
from torchcaps.comparison import page, tables
from torchcaps.comparison.design import Design, Trial, make_design
from torchcaps.comparison.folder import CASES, CSV, JSON, PAGE, read_record, register
from torchcaps.comparison.held_out import held_out_scores
from torchcaps.comparison.results import Outcome, summarise
from torchcaps.comparison.rows import ResolvedRow, Row, equal_settings, resolve_rows
from torchcaps.devices import choose_device, host_by_default
from torchcaps.errors import TorchcapsError
from torchcaps.inference.precision import choose_precision
from torchcaps.messages import notice, warn
from torchcaps.ops.backends import Backend
from torchcaps.settings import Amount, Count, CountOrZero, as_table, checked
from torchcaps.training import train
from torchcaps.training.plan import as_json
from torchcaps.training.recipe_files import merged, own_recipe
from torchcaps.training.trainer import check_backend


@host_by_default()
def compare(
    models: Sequence[str | Row | tuple[str, Mapping[str, Any]]],
    data: Any,
    *,
    out: files.PathLike,
    seeds: int = 1,
    folds: int | None = None,
    seed: int = 0,
    recipe: files.PathLike = "default",
    epochs: int | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    patience: int | None = None,
    settings: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    backbone: files.PathLike | None = None,
    unfreeze: int | None = None,
    data_options: Mapping[str, Any] | None = None,
    device: str | torch.device = "auto",
    precision: str = "auto",
    backend: Backend = "auto",
    checkpoint_seconds: float = 60.0,
    progress: bool = True,
) -> dict[str, Any]:
    """Trains each row on the same splits for the same length, and scores it on held-out cases.

    The same call continues after an interruption, also with other rows or more seeds. A row whose
    training fails gets a warning and an `error`, and the others go on. The keywords that are not
    listed here are `train`'s, for every row.

    Args:
        models: The rows: names, pairs (name, settings) or `Row`s. The first is the reference.
        data: Anything that `torchcaps.data.load_data` reads.
        out: The folder for the runs, and for the result as JSON, CSV and HTML.
        seeds: How many times everything is repeated.
        folds: Cross-validate over this many folds of the training data. Without it, the test
            split is scored, or a fifth of data that has none.
        seed: The first seed; the others count up from it.
        epochs: For every row. By default the most that any row's recipe asks for.
        minutes: For every training, in place of a number of epochs.
        options: Keywords for `create_model`. Each goes to the rows whose model has it, and so do
            `backbone` and `unfreeze`.

    Returns:
        Plain JSON values. Each of `rows` has `model`, `accuracy`, `accuracy_interval`,
        `parameters`, `seconds` and `runs`; after the first, also `difference`,
        `difference_interval` and `verdict`. `notes` says in words how they came about.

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
    machine = _machine(device, precision, backend, checkpoint_seconds)
    flags = {
        "epochs": epochs,
        "minutes": minutes,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "patience": patience,
        "options": options,
        "options.backbone": backbone and os.fspath(backbone),
        "options.unfreeze": unfreeze,
    }
    shared = merged({}, as_table("settings", settings or {}))
    shared = merged(shared, {key: value for key, value in flags.items() if value is not None})
    rows = resolve_rows(models, recipe, shared)
    request = {"seed": seed, "folds": folds, "recipe": own_recipe(recipe) or str(recipe)}
    request = as_json(request | shared)
    read_record(folder, request)  # Before the data is read, which can take minutes.

    reading = as_table("data_options", data_options or {})
    designs = _designs(rows, data, reading, list(range(seed, seed + count)), folds)
    equal = equal_settings(rows, [design.trials[0] for design in designs], backend)
    outcomes = [Outcome(row.given(equal), each) for row, each in zip(rows, designs, strict=True)]
    with locked(folder):
        places = register(folder, request, outcomes)
        for line in [*designs[0].data.summary, *filter(None, [designs[0].remark])]:
            notice("%s", line)
        # Trial by trial, so that a change in the machine's load meets all rows alike.
        jobs = [
            (outcome, outcome.design.trials[index], place)
            for index in range(len(designs[0].trials))
            for outcome, place in zip(outcomes, places, strict=True)
        ]
        for number, (outcome, trial, place) in enumerate(jobs, start=1):
            if outcome.error is None:
                notice("Run %d of %d: %s, %s.", number, len(jobs), outcome.row.name, trial.name)
                _attempt(outcome, trial, place / trial.name, machine, progress)
        result = summarise(outcomes, equal)
        files.write_text(folder / JSON, json.dumps(result, indent=2) + "\n")
        tables.write_results(folder / CSV, result)
        tables.write_cases(folder / CASES, outcomes)
        files.write_text(folder / PAGE, page.render(result))
    return result


def _designs(
    rows: Sequence[ResolvedRow],
    source: Any,
    options: Mapping[str, Any],
    seeds: list[int],
    folds: int | None,
) -> list[Design]:
    """Each row's. The data is read once for each size and fit, which do not change its folds."""
    made: dict[str, Design] = {}
    for row in rows:
        if (key := repr(row.data_options)) not in made:
            made[key] = make_design(source, {**options, **row.data_options}, seeds, folds)
    first, *others = made.values()
    if not all(torch.equal(first.cases.labels, other.cases.labels) for other in others):
        raise TorchcapsError(f"{first.data.source} gives other cases at another image_size or fit")
    return [made[repr(row.data_options)] for row in rows]


def _attempt(
    outcome: Outcome, trial: Trial, folder: Path, machine: Mapping[str, Any], progress: bool
) -> None:
    """Trains or continues one run and scores it, or notes why that failed."""
    row = outcome.row
    assert trial.data.test is not None
    try:
        run = train(
            row.model,
            replace(trial.data, summary=()),
            out=folder,
            recipe=row.recipe,
            settings=row.settings,
            seed=trial.seed,
            resume=True,
            progress=progress,
            **machine,
        )
        scores, outcome.parameters = held_out_scores(
            run, trial.data.test, machine["device"], machine["backend"], progress=progress
        )
        outcome.add(trial, run, scores)
    except BrokenPipeError:
        raise
    except Exception as error:  # A user's own network may raise anything.
        kind = "" if isinstance(error, TorchcapsError) else f"{type(error).__name__}: "
        outcome.error = f"in {trial.name}: {kind}{error}"
        warn(f"{row.name} failed {outcome.error}")


def _machine(
    device: str | torch.device, precision: str, backend: Backend, checkpoint_seconds: float
) -> dict[str, Any]:
    """`train`'s keywords, checked now so that a slip does not fail every row."""
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise TorchcapsError("a comparison runs in one process: start it without torchrun")
    choose_precision(precision, choose_device(device))
    check_backend(backend, choose_device(device))
    seconds = checked("checkpoint_seconds", Amount, checkpoint_seconds)
    return {
        "device": device,
        "precision": precision,
        "backend": backend,
        "checkpoint_seconds": seconds,
    }
