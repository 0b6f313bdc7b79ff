"""What a run records of its data: where it lies, how it was read, and what it held."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchcaps.checkpoint import layout, sources
from torchcaps.checkpoint.digests import Digests, checksum, digests_of, joined, read_digests
from torchcaps.checkpoint.record import Run
from torchcaps.data import Data, Preprocessing
from torchcaps.data.dataset import Grouping
from torchcaps.data.groups import separated
from torchcaps.data_options import DataOptions, ReadingOptions
from torchcaps.errors import TorchcapsError
from torchcaps.messages import reading
from torchcaps.settings import as_json, parse, prefixed, without_none

_SURVEYED = 200  # Training images, which show whether they are centred.


@dataclass(frozen=True)
class Fold:
    """The fold that a run holds out: the `number`, from 1, of so many `folds` of this `seed`."""

    number: int
    folds: int
    seed: int

    def title(self, data: Data) -> str:
        return f"fold {self.number} of {self.folds} of {data.source}"


@dataclass(frozen=True, kw_only=True)
class TracedData(Data):
    """Data that is read once for many runs, each of which still records how to read it again."""

    origin: Any
    options: Mapping[str, Any]
    fold: Fold | None = None


@dataclass(frozen=True, kw_only=True)
class DataRecord:
    """`training.data` in a run's record. None stands for what is not known."""

    source: str  # As it was given.
    fingerprint: str  # Of the data before its validation split.
    train: int
    validation: int
    test: int | None
    location: dict[str, Any] | None  # From `sources.locate`.
    options: dict[str, Any] | None  # The keywords of `load_data`.
    checksums: dict[str, str] | None  # Of each split.
    files: str | None  # From `sources.file_stamp`.
    fold: Fold | None
    grouping: Grouping  # Which groups of the data count in its splits and hashes.
    avoids_seen: bool  # Whether its validation split has nothing that `init` trained on.
    centred: bool | None

    def reading_options(self) -> dict[str, Any]:
        """The run's classes and preprocessing settle all other keywords."""
        return {k: v for k, v in (self.options or {}).items() if k in ReadingOptions.names()}

    def other_preprocessing(self, options: Mapping[str, Any]) -> set[str]:
        """The options for preprocessing that differ from the run's."""
        names = set(DataOptions.names()) - {*ReadingOptions.names(), "multi_label"}
        given = as_json({name: options.get(name) for name in names})
        return {name for name in names if given[name] != (self.options or {}).get(name)}

    def places(self, run: Run) -> tuple[Any, Any]:
        """The source where it was, and at the way that led to it from the run; None if absent."""
        if self.location is None:
            return None, None
        with reading(run.path / layout.RECORD):
            return sources.source_at(self.location), sources.source_at(self.location, run.path)

    def is_same_set(self, run: Run, data: Data, options: Mapping[str, Any]) -> bool:
        """Whether the data lies where the run's did, and has as many cases to train on."""
        count = len(data.train or ()) + len(data.validation or ())
        is_there = sources.resolved(data.source) in filter(None, self.places(run))
        is_there = is_there and options.get("pattern") == self.reading_options().get("pattern")
        return is_there and self.fold is None and count == self.train + self.validation

    def as_divided(self, data: Data) -> Data:
        """The source's data in the run's splits."""
        if self.fold is None:
            return data
        part = separated(data).folds(self.fold.folds, seed=self.fold.seed)[self.fold.number - 1]
        return replace(part, source=self.fold.title(data))

    def as_trained(self, data: Data) -> Data | None:
        """The data with the groups that counted, if the run was trained on just this."""
        with suppress(TorchcapsError):  # Such as a new class among the training images.
            if len(data.train or ()) < self.train:  # This shows without decoding it.
                return None
            data = data.without_groups() if self.grouping == "none" else separated(data)
            if data.fingerprint() == self.fingerprint:
                return data
            # Data that was loaded in Python has groups that the run may not have known of.
            is_older = self.grouping == "named"
            if is_older and (plain := data.without_groups()).fingerprint() == self.fingerprint:
                return plain
        return None

    def changed_splits(self, data: Data, source: Any) -> list[str]:
        """The splits whose images, labels or groups are not those on record."""
        with reading(layout.RECORD):
            expected = {name: int(text, 16) for name, text in (self.checksums or {}).items()}
        untouched = sources.is_built_in(source)
        if self.files is not None and self.options is not None:
            with suppress(TorchcapsError):
                untouched = sources.file_stamp(source, data) == self.files
        if not untouched:
            with suppress(TorchcapsError):
                data = separated(data)
        if data.validation is None and "validation" in expected:  # Training set it aside.
            expected["train"] = (expected.get("train", 0) + expected.pop("validation")) % 2**64

        def differs(name: str) -> bool:
            with suppress(TorchcapsError):  # Such as a new class among the training images.
                return name not in data.splits or checksum(data.splits[name]) != expected.get(name)
            return True

        names = [name for name in {**expected, **data.splits} if name == "test" or not untouched]
        return list(filter(differs, names))


def data_record(run: Run | None) -> DataRecord | None:
    """None for a model that `train` did not write."""
    if run is None or not run.training:
        return None
    with reading(path := run.path / layout.RECORD), prefixed(f"{path} cannot be used"):
        return parse(DataRecord, run.training["data"], "training.data.")


def seen_by(
    run: Run, data: Data, options: Mapping[str, Any], *, trains: bool = False
) -> Digests | None:
    """A run's digests. If it has none, they are made again from its seed, if this is its data."""
    digests, known = read_digests(run.path), data_record(run)
    is_read = trains or data.test is None  # Scoring a test split need not decode the others.
    if digests and known and is_read and data.train and known.is_same_set(run, data, options):
        # Its cases may have been saved anew, or be decoded otherwise than they were.
        content = data.train.identities.content
        return joined(digests, {"train": content[~np.isin(content, digests.get("validation", []))]})
    if digests is not None or known is None or (own := known.as_trained(data)) is None:
        return digests
    recipe, seed = run.training["recipe"], run.training["seed"]
    if not run.training.get("init"):  # Otherwise an earlier run may have trained on any of it.
        own = own.with_validation(recipe["validation"], seed=seed, limit=recipe["validation_limit"])
    digests = digests_of(own)
    del digests["train_groups"]  # The data may show more of them than the run knew.
    return digests


def reading_options(run: Run | None) -> dict[str, Any]:
    known = data_record(run)
    return known.reading_options() if known else {}


def learned_centred(run: Run | None, preprocessing: Preprocessing) -> bool:
    """Whether small or off-centre ink is new to a run. If unknown, whether it has MNIST's size."""
    known = data_record(run)
    if known is None or known.centred is None:
        return preprocessing.shape == (1, 28, 28)
    return known.centred


def describe_data(
    data: Data,
    source: Any,
    options: Mapping[str, Any],
    *,
    loaded: Data,
    folder: Path,
    fingerprint: str,
    resumed: Run | None,
) -> DataRecord:
    """The record of `data` after its validation split.

    `source` and `options` are what `load_data` was given, and `loaded` is what it returned.
    """
    assert data.grouping != "pending"
    # A fine-tuning may leave out some of the source's own validation split.
    splits = (data if loaded.validation is None else loaded).splits
    fold, known = None, data_record(resumed)
    if isinstance(source, TracedData):
        source, options, fold = source.origin, source.options, source.fold
    given = {key: value for key, value in without_none(options).items() if key != "preprocessing"}
    # Loaded data still has the name of its source, but not the options that it was read with.
    is_loaded = isinstance(source, Data)
    source = source.source if is_loaded else source
    return DataRecord(
        source=data.source,
        fingerprint=fingerprint,
        train=len(data.train or ()),
        validation=len(data.validation or ()),
        test=len(data.test or ()),
        location=sources.locate(source, Path(os.path.realpath(folder))),
        options=None if is_loaded else as_json(given),
        checksums={name: f"{checksum(splits[name]):016x}" for name in splits},
        files=sources.file_stamp(source, data),
        fold=fold,
        grouping=data.grouping,
        avoids_seen=known is None or known.avoids_seen,
        centred=_is_centred(data),
    )


def _is_centred(data: Data) -> bool:
    """Whether nearly all training images show one large mark amid a plain ground, like MNIST."""
    if data.train is None or data.preprocessing.background is None:
        return False
    rows = torch.linspace(0, len(data.train) - 1, min(len(data.train), _SURVEYED)).long()
    images = (data.train.images(row[None])[0] for row in rows)
    return sum(map(data.preprocessing.looks_off_centre, images)) <= 0.02 * len(rows)
