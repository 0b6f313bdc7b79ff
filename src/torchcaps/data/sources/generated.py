"""The data sets that are made from a copy of MNIST, named `NAME` or `NAME:SOURCE`."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
from numpy.random import RandomState

from torchcaps.data import composition
from torchcaps.data.composition import DIGIT_SIDE, Digits
from torchcaps.data.labels import Labels
from torchcaps.data.listing import SPLITS
from torchcaps.data.parts import (
    ArraySplit,
    Layers,
    RawSplit,
    RawSplits,
    ReadOptions,
    array_chunks,
    index_name,
)
from torchcaps.data.pixels import BYTE, range_for_training
from torchcaps.data.preprocessing import Preprocessing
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


def read(name: str, source: dict[str, Callable[[], RawSplit]]) -> RawSplits:
    """Each split is made from the digits of the same split of the source."""
    digits: dict[str, Callable[[], Digits]] = {
        split: cache(partial(_digits, name, raw)) for split, raw in source.items()
    }
    if "train" in digits and "validation" not in digits:
        # Images that were held out later would share their digits with the training images.
        whole = digits["train"]
        digits["train"] = lambda: _share(whole(), held_out=False)
        digits["validation"] = lambda: _share(whole(), held_out=True)
    return {split: partial(_read, name, split, found) for split, found in digits.items()}


def _digits(name: str, open_raw: Callable[[], RawSplit]) -> Digits:
    raw = open_raw()
    shape, seen = raw.survey()
    if shape != (1, DIGIT_SIDE, DIGIT_SIDE) or raw.labels.several:
        raise TorchcapsError(
            f"{name} is made from grey images of 28×28 with one label each, but {raw.title} has "
            + ("several labels" if raw.labels.several else "×".join(map(str, shape)))
        )
    settings = Preprocessing(shape, pixel_range=range_for_training(seen) if seen else BYTE)
    batches = [
        batch if batch.dtype == np.uint8 else (batch * 255).round().astype(np.uint8)
        for batch in raw.converted(settings)
    ]
    return Digits(np.concatenate(batches)[:, 0], raw.labels.values, raw.labels.names)


def _share(digits: Digits, *, held_out: bool) -> Digits:
    count = len(digits.classes)
    last = RandomState(_SEEDS["validation"]).permutation(count) < min(count // 10, _MAX_HELD_OUT)
    chosen = last if held_out else ~last
    return Digits(digits.images[chosen], digits.classes[chosen], digits.names)


def _read(name: str, split: str, found: Callable[[], Digits], _: ReadOptions) -> RawSplit:
    digits, compose = found(), _METHODS[name][split]
    title, count = f"the {split} split of {name}", len(digits.classes)
    if len(np.unique(digits.classes)) < 2:
        raise TorchcapsError(f"{title} needs digits of two classes or more: its source has too few")

    def draw(rows: np.ndarray, seed: int) -> Layers:
        return compose(digits, rows, RandomState(seed % 2**32))

    random, pictures, objects = RandomState(_SEEDS[split]), [], []
    for start in range(0, count, _CHUNK):
        layers = compose(digits, np.arange(start, min(start + _CHUNK, count)), random)
        pictures.append(layers.images.sum(axis=1, dtype=np.uint16).clip(max=255).astype(np.uint8))
        objects.append(layers.classes)
    classes, names = np.concatenate(objects), digits.names
    values = (
        classes[:, 0] if classes.shape[1] == 1 else np.eye(len(names), dtype=bool)[classes].any(1)
    )
    chunks = partial(array_chunks, np.concatenate(pictures))
    layout = ReadOptions(channels_last=False)
    return ArraySplit(title, Labels(values, names), index_name, [], chunks, layout, BYTE, draw=draw)
