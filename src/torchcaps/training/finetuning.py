"""Starting from another run's weights."""

import hashlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from torchcaps.checkpoint import Run, load
from torchcaps.checkpoint.digests import Digests, seen_in, with_converted, with_trained_groups
from torchcaps.checkpoint.provenance import data_record, seen_by
from torchcaps.data import Data, Preprocessing, load_data
from torchcaps.data.groups import whole_groups
from torchcaps.data.loading import read_data
from torchcaps.data.sample import BYTE, UNIT
from torchcaps.data.transforms.colour import has_colour
from torchcaps.data.transforms.intensity import as_bytes, as_unit
from torchcaps.data_options import ReadingOptions
from torchcaps.errors import TorchcapsError
from torchcaps.messages import notice
from torchcaps.models import Classifier
from torchcaps.models.adaptation import format_size
from torchcaps.models.config import FROM_DATA
from torchcaps.training.recipe import Recipe

_SURVEYED = 200


def weights_fingerprint(weights: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in weights.values():
        digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


def with_new_validation(data: Data, earlier: Digests, recipe: Recipe, seed: int) -> Data:
    """Validates on what earlier runs validated on, and on a share of what is new to them."""
    split, by_group = data.validation or data.train, data.grouping != "none"
    if split is None or not (data.validation or recipe.validation):
        return data
    seen = seen_in(split, earlier, by_group=by_group, blanks=split.groups is None)
    if seen.trained.any():
        count = f"{seen.trained.sum():,}"
        notice("The weights were trained on %s of the cases, which are not validated on.", count)
    if data.validation is not None:
        rest = None if seen.trained.all() else split.subset(~seen.trained)
        return replace(data, validation=rest)
    new, taken = np.flatnonzero(~seen.met), seen.met & ~seen.trained
    if len(new):
        fresh = replace(data, train=split.subset(new))
        taken[new] = fresh.validation_mask(recipe.validation, seed, recipe.validation_limit)
    # A class that would have nothing left to train on gets its cases back.
    cases, classes = (each.numpy() for each in data.task.pairs(split.labels))
    needed = np.isin(np.arange(len(split)), cases[~np.isin(classes, classes[~taken[cases]])])
    return data.validating(taken & ~whole_groups(split, needed))


def _has_no_scale_for(data: Data, run: Preprocessing) -> bool:
    """Whether a run of ordinary pictures meets values of another kind, such as 12-bit ones."""
    fitted = data.preprocessing
    if run.dims != 2 or run.pixel_range not in (UNIT, BYTE):
        return False
    if fitted.pixel_range not in (UNIT, BYTE):
        return fitted.pixel_type != run.pixel_type
    # Files that state a scale of their own leave no mark but their finer levels.
    are_unmarked = fitted.pixel_type is None and run.pixel_type is None
    return are_unmarked and any((as_unit(as_bytes(x)) != x).any() for _, x in _surveyed(data))


def _surveyed(data: Data) -> Iterator[tuple[str, np.ndarray]]:
    """Some training images, evenly spread, with their names."""
    if (train := data.train) is not None:
        for row in np.linspace(0, len(train) - 1, min(len(train), _SURVEYED)).astype(int):
            yield train.name(row), train.images([row])[0].numpy()


def _is_convertible(fitted: Preprocessing, kept: Preprocessing) -> bool:
    """Whether inputs that `fitted` has scaled can still be given the scale of `kept`."""
    if kept.dims == 2:
        are_usual = {fitted.pixel_range, kept.pixel_range} <= {UNIT, BYTE}
        stand_in = are_usual and fitted.pixel_type != kept.pixel_type
        return stand_in or fitted.pixel_range == kept.pixel_range
    return kept.dims == 1


class InitialWeights:
    """The run that a fine-tuning starts from."""

    def __init__(self, run: Run) -> None:
        self.run = run
        model = load(run.path)
        self._source: Any = None  # Of the new data, if that can be read again.
        self._options: Mapping[str, Any] = {}
        self._config, self._weights = model.config, model.state_dict()

    def fingerprint(self) -> str:
        return weights_fingerprint(self._weights)

    def load_data(self, source: Any, options: Mapping[str, Any]) -> Data:
        """The new data with its own classes and, by default, the run's preprocessing."""
        before, known = self.run.preprocessing, data_record(self.run)
        scales = {name for name in ("pixel_range", "spacing", "intensity") if options.get(name)}
        anew = scales & known.other_preprocessing(options) if known else scales
        kept = replace(before, fit=options.get("fit") or before.fit)
        size = options.get("image_size") or before.shape[1:]
        if np.ravel(size).tolist() not in (list(before.shape[1:]), list({*before.shape[1:]})):
            raise TorchcapsError(
                f"{self.run.path} takes images of {format_size(before.shape[1:])}: "
                "leave out image_size"
            )
        is_read_once = isinstance(source, Data | Iterator)
        self._source, self._options = None if is_read_once else source, options
        if before.dims == 2 or anew or is_read_once:
            fixed = {"dims": before.dims, "image_size": before.shape[1:], "fit": before.fit}
            data = load_data(source, **{**fixed, **options})
            self._check_colour(data)
            fitted = replace(data.preprocessing, shape=before.shape)
            if before.fit != "content":  # Then it changes no input, and only describes the data.
                kept = replace(kept, background=fitted.background)
            if anew or "preprocessing" in options or _has_no_scale_for(data, before):
                kept = fitted
            if fitted == kept or (is_read_once and _is_convertible(fitted, kept)):
                return load_data(data, preprocessing=kept)
            if is_read_once:
                raise TorchcapsError(
                    f"{data.source} was loaded at another scale than {self.run.path} has: pass its "
                    "source, or load it with `preprocessing=read_run(run).preprocessing`"
                )
        notice("The data keeps the scale of %s.", self.run.path)
        return load_data(source, **{"preprocessing": kept, **options})

    def _check_colour(self, data: Data) -> None:
        settings = data.preprocessing
        is_greyed = (settings.dims, settings.shape[0], self.run.preprocessing.shape[0]) == (2, 3, 1)
        if not is_greyed or settings.fit == "content":
            return
        for name, image in _surveyed(data):
            if has_colour(as_bytes(image)):
                raise TorchcapsError(
                    f"{self.run.path} takes grey images, and would lose the colour of "
                    f"{name}. Train without --init; or, if colour does not matter, "
                    "make the images grey, or give --fit content for ink on paper"
                )

    def seen(self, data: Data) -> Digests | None:
        """What the run saw, and every run that it was fine-tuned from."""
        own = self._as_the_run_reads(data)
        if (digests := seen_by(self.run, own, self._options, trains=True)) is None:
            return None
        if own is not data:
            for name, split in data.splits.items():
                digests = with_converted(digests, own.splits[name], split)
        return with_trained_groups(digests, data)

    def _as_the_run_reads(self, data: Data) -> Data:
        """The run knows its cases only by what its own preprocessing made of them."""
        kept = replace(self.run.preprocessing, background=data.preprocessing.background)
        if self._source is None or kept == data.preprocessing:
            return data
        reading = {
            key: value for key, value in self._options.items() if key in ReadingOptions.names()
        }
        with suppress(TorchcapsError), warnings.catch_warnings(action="ignore"):
            return read_data(self._source, "none", preprocessing=kept, **reading)
        return data  # What the run cannot read, it has not seen.

    def options(self, data: Data) -> dict[str, Any]:
        """The run's model options, but for those that have to be chosen anew."""
        same_count = len(data.class_names) == len(self.run.class_names)
        anew = FROM_DATA + (() if same_count else self._config.chosen_from_classes)
        return {name: value for name, value in self.run.options.items() if name not in anew}

    def copy_into(self, model: Classifier) -> None:
        """Copies every weight but those that belong to other classes or to another decoder."""
        same_classes = tuple(model.class_names) == self.run.class_names
        weights = model.state_dict()
        fitting = {
            n for n, t in self._weights.items() if n in weights and t.shape == weights[n].shape
        }
        head = model.head_layers()

        def layers(names: Iterable[str]) -> set[str]:
            return {name.rpartition(".")[0] for name in names}

        def within(layer: str, parts: Iterable[str]) -> bool:
            return any(f"{layer}.".startswith(f"{part}.") for part in parts)

        fresh = layers(weights.keys() - fitting)
        if not same_classes:
            fresh |= {layer for layer in layers(weights) if within(layer, head)}
        for layer in sorted(fresh | layers(self._weights.keys() - weights.keys())):
            if not within(layer, (*head, "decoder")):
                raise TorchcapsError(
                    f"the model's options change its layer {layer!r}, so the weights of "
                    f"{self.run.path} do not fit: leave those options as that run has them"
                )
        taken = {n: self._weights[n] for n in fitting if n.rpartition(".")[0] not in fresh}
        model.load_state_dict(weights | taken)
        but = f", but for the layers {', '.join(sorted(fresh))}" if fresh else ""
        notice("Starting from the weights of %s%s.", self.run.path, but)
