"""Which cases each training of a comparison learns from, and which it is scored on."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from torchcaps.checkpoint import layout
from torchcaps.checkpoint.provenance import Fold, TracedData, data_record
from torchcaps.checkpoint.record import read_record
from torchcaps.data import Data, Split
from torchcaps.data.dataset import Grouping
from torchcaps.data.groups import separated
from torchcaps.data.loading import read_data
from torchcaps.errors import TorchcapsError
from torchcaps.training.plan import check_trainable

_PARTS = 5  # Data without a test split holds out one of these.


@dataclass(frozen=True)
class Trial:
    """What every row is trained on once. `data.test` is these `rows` of the design's cases."""

    seed: int
    fold: int | None
    data: Data
    rows: np.ndarray

    @property
    def name(self) -> str:
        return f"seed-{self.seed}" + ("" if self.fold is None else f"-fold-{self.fold}")


@dataclass(frozen=True)
class Design:
    """The trials of each seed, which together score every one of `cases` once."""

    data: Data
    cases: Split
    seeds: list[int]
    folds: int | None
    trials: list[Trial]
    remark: str | None

    def fingerprint(self) -> str:
        """Of all that is trained on or scored."""
        scored = replace(self.data, train=None if self.folds else self.data.test, validation=None)
        return self.data.fingerprint() + scored.fingerprint()


def make_design(
    source: Any,
    options: Mapping[str, Any],
    seeds: list[int],
    folds: int | None,
    folder: Path | None = None,
) -> Design:
    """With folds, each seed draws its own. Otherwise all seeds are scored on the same cases."""
    loaded = _as_before(source, options, folder)
    check_trainable(loaded)
    design = _design(loaded, source, options, seeds, folds)
    if loaded.grouping == "named" and options.get("groups") is not False:
        _check_groups(design, source, options, folder)
    return design


def _check_groups(design: Design, source: Any, options: Mapping[str, Any], folder: Any) -> None:
    """The splits of an earlier release kept only those groups together that an option named."""
    keywords = {"preprocessing": design.data.preprocessing, **options}
    with warnings.catch_warnings(action="ignore"):  # It has been read once already.
        found = read_data(source, "found", **keywords)
    leaks = [*map(len, found.splits.values())] != [*map(len, design.data.splits.values())]
    pool = replace(found, test=None).for_evaluation()[0]
    if not leaks and pool.groups is not None and (design.folds or found.test is None):
        if design.folds:
            held_out = [trial.rows for trial in design.trials]
        else:
            held_out = design.data.fold_indices(_PARTS, seed=design.seeds[0])[:1]
        groups = pool.groups
        leaks = any(np.isin(groups, groups[rows]).sum() > len(rows) for rows in held_out)
    if leaks:
        raise TorchcapsError(
            f"the runs in {folder} were scored on patients or copies that they also trained on, "
            "which flatters them: choose another --out, or give --no-groups to go on as before"
        )


def _design(
    loaded: Data, source: Any, options: Mapping[str, Any], seeds: list[int], folds: int | None
) -> Design:
    parts = {each.name: getattr(loaded, each.name) for each in fields(Data)}
    whole = TracedData(**parts, origin=source, options=options)
    if folds is not None:
        trials = [trial for seed in seeds for trial in _folds(whole, folds, seed)]
        cases = replace(whole, test=None).for_evaluation()[0]
        unused = None if whole.test is None else "The data's own test split is in no fold."
        return Design(whole, cases, seeds, folds, trials, unused)
    data: Data = whole
    remark = None
    if whole.test is None:
        try:
            data = next(_folds(whole, _PARTS, seeds[0])).data
        except TorchcapsError as error:
            raise TorchcapsError(
                f"{whole.source} has no test split, and a fifth cannot be held out ({error}): "
                "give a test split, or a smaller number as --folds"
            ) from error
        remark = "The data has no test split, so a fifth is held out; --folds 5 scores all of it."
    assert data.test is not None
    trials = [Trial(seed, None, data, np.arange(len(data.test))) for seed in seeds]
    return Design(whole, data.test, seeds, None, trials, remark)


def _as_before(source: Any, options: Mapping[str, Any], folder: Path | None) -> Data:
    """The data with the groups and the preprocessing of the runs in the folder, if it has any."""
    grouping: Grouping = "found"
    for path in sorted(folder.glob(f"*/seed-*/{layout.RECORD}")) if folder else ():
        with suppress(TorchcapsError):  # A damaged run is named when its turn comes.
            run = read_record(path.parent)
            if (known := data_record(run)) is None:
                continue
            grouping = "named" if known.grouping == "named" else "found"
            if not known.other_preprocessing(options):
                keywords = {
                    "class_names": run.class_names,
                    "preprocessing": run.preprocessing,
                    **options,
                }
                break
    else:
        keywords = dict(options)
    return separated(read_data(source, grouping, **keywords))


def _folds(whole: TracedData, count: int, seed: int) -> Iterator[Trial]:
    parts = zip(whole.folds(count, seed=seed), whole.fold_indices(count, seed=seed), strict=True)
    for number, (part, rows) in enumerate(parts, start=1):
        assert isinstance(part, TracedData)
        fold = Fold(number, count, seed)
        yield Trial(seed, number, replace(part, fold=fold, source=fold.title(whole)), rows)
