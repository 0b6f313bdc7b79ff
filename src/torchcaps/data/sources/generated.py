"""The data sets that are made from a copy of MNIST, named `NAME` or `NAME:SOURCE`."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.random import RandomState

from torchcaps.data.decoding import Decoder
from torchcaps.data.fitting import fit_preprocessing
from torchcaps.data.labels import Labels
from torchcaps.data.listing import SPLITS
from torchcaps.data.manifest import Layers, Manifest, Manifests, Stack
from torchcaps.data.request import Request
from torchcaps.data.sample import BYTE
from torchcaps.data.sources import composition
from torchcaps.data.sources.composition import DIGIT_SIDE, Digits
from torchcaps.errors import TorchcapsError

_Compose = Callable[[Digits, np.ndarray, RandomState], Layers]

_METHODS: dict[str, dict[str, _Compose]] = {
    "multimnist": dict.fromkeys(SPLITS, composition.overlapped),
    # No warped digit may train a model or choose one.
    "generated-affnist": dict.fromkeys(SPLITS, composition.shifted) | {"test": composition.warped},
}
NAMES = tuple(_METHODS)

# Changing any of these changes the test sets.
_SEEDS = {"train": 0, "validation": 1, "test": 2}
_CHUNK = 500
_MAX_HELD_OUT = 2000


def parse(text: str) -> tuple[str, str] | None:
    """The name of a generated set and its source, if the text is one."""
    name, colon, source = text.partition(":")
    return (name.casefold(), source if colon else "mnist") if name.casefold() in NAMES else None


def read(name: str, source: Manifests, request: Request) -> Manifests:
    """Each split is made from the digits of the same split of the source."""
    digits = {split: _digits(name, each, Decoder(request)) for split, each in source.items()}
    if "train" in digits and "validation" not in digits:
        # Images that were held out later would share their digits with the training images.
        images, classes, names = digits["train"]
        count = min(len(classes) // 10, _MAX_HELD_OUT)
        held_out = RandomState(_SEEDS["validation"]).permutation(len(classes)) < count
        digits["train"] = Digits(images[~held_out], classes[~held_out], names)
        digits["validation"] = Digits(images[held_out], classes[held_out], names)
    first = next(iter(source.values()))
    return {split: _manifest(name, split, found, first) for split, found in digits.items()}


def _digits(name: str, manifest: Manifest, decoder: Decoder) -> Digits:
    settings, found = fit_preprocessing(manifest, decoder).preprocessing, manifest.labels
    assert found is not None
    if settings.shape != (1, DIGIT_SIDE, DIGIT_SIDE) or found.several:
        raise TorchcapsError(
            f"{name} is made from grey images of 28×28 with one label each, but {manifest.title} "
            f"has {'several labels' if found.several else '×'.join(map(str, settings.shape))}"
        )
    batches = [
        batch if batch.dtype == np.uint8 else (batch * 255).round().astype(np.uint8)
        for _, batch in decoder.converted(manifest, settings)
    ]
    return Digits(np.concatenate(batches)[:, 0], found.values, found.names)


def _manifest(name: str, split: str, digits: Digits, source: Manifest) -> Manifest:
    compose, title, count = (
        _METHODS[name][split],
        f"the {split} split of {name}",
        len(digits.classes),
    )
    if len(np.unique(digits.classes)) < 2:
        raise TorchcapsError(f"{title} needs digits of two classes or more: its source has too few")
    random, pictures, objects = RandomState(_SEEDS[split]), [], []
    for start in range(0, count, _CHUNK):
        layers = compose(digits, np.arange(start, min(start + _CHUNK, count)), random)
        pictures.append(layers.images.sum(axis=1, dtype=np.uint16).clip(max=255).astype(np.uint8))
        objects.append(layers.classes)
    classes, names = np.concatenate(objects), digits.names
    values = (
        classes[:, 0] if classes.shape[1] == 1 else np.eye(len(names), dtype=bool)[classes].any(1)
    )
    return Manifest(
        title=title,
        inputs=replace(Stack.of(np.concatenate(pictures)), channels_last=False, scale=BYTE),
        labels=Labels(values, names),
        draw=lambda rows, seed: compose(digits, rows, RandomState(seed % 2**32)),
        notes=source.notes,
        used_options=source.used_options - {"group_column", "group_folders"},
    )
