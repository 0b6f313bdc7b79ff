"""MultiMNIST and a likeness of affNIST, made from a copy of MNIST: `NAME` or `NAME:SOURCE`.

The draws come from `RandomState`, whose stream is frozen, so a seed's test set never changes.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import RandomState

from torchcaps.data.decoding import Decoder
from torchcaps.data.fitting import Survey
from torchcaps.data.labels import Labels
from torchcaps.data.manifest import Layers, Manifest, Manifests, Stack
from torchcaps.data.request import Request
from torchcaps.data.sample import BYTE
from torchcaps.data.transforms.intensity import as_bytes
from torchcaps.errors import TorchcapsError

NAMES = ("multimnist", "generated-affnist")

# Changing any of these changes the test sets.
_SEEDS = {"train": 0, "validation": 1, "test": 2}
_CHUNK = 500
_MAX_HELD_OUT = 2000
_DIGIT_SIDE = 28
_PAIR_SHIFT = 4
_AFFINE_SIDE = 40
_WARPED_SIDE = 56  # Holds every warp of a whole 28×28 image.
_ROTATION, _SHEAR, _STRETCH = 20.0, 0.2, 0.2


class Digits(NamedTuple):
    """One split of the source."""

    images: np.ndarray  # Bytes [N, 28, 28].
    classes: np.ndarray  # Indices [N] into the names.
    names: tuple[str, ...]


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
    settings, found = Survey(manifest, decoder).fit(), manifest.labels
    assert found is not None
    if settings.shape != (1, _DIGIT_SIDE, _DIGIT_SIDE) or found.several:
        raise TorchcapsError(
            f"{name} is made from grey images of 28×28 with one label each, but {manifest.title} "
            f"has {'several labels' if found.several else '×'.join(map(str, settings.shape))}"
        )
    batches = [as_bytes(batch) for _, batch in decoder.converted(manifest, settings)]
    return Digits(np.concatenate(batches)[:, 0], found.values, found.names)


def _manifest(name: str, split: str, digits: Digits, source: Manifest) -> Manifest:
    title, count = f"the {split} split of {name}", len(digits.classes)
    # No warped digit may train a model or choose one.
    compose = _overlapped if name == "multimnist" else _warped if split == "test" else _shifted
    if len(np.unique(digits.classes)) < 2:
        raise TorchcapsError(f"{title} needs digits of two classes or more: its source has too few")
    random, pictures, objects = RandomState(_SEEDS[split]), [], []
    for start in range(0, count, _CHUNK):
        layers = compose(digits, np.arange(start, min(start + _CHUNK, count)), random)
        pictures.append(layers.images.sum(axis=1, dtype=np.uint16).clip(max=255).astype(np.uint8))
        objects.append(layers.classes)
    classes, names = np.concatenate(objects), digits.names
    is_single = classes.shape[1] == 1
    values = classes[:, 0] if is_single else np.eye(len(names), dtype=bool)[classes].any(1)
    return Manifest(
        title=title,
        inputs=replace(Stack.of(np.concatenate(pictures)), channels_last=False, scale=BYTE),
        labels=Labels(values, names),
        draw=lambda rows, seed: compose(digits, rows, RandomState(seed % 2**32)),
        notes=source.notes,
        used_options=source.used_options - {"group_column", "group_folders"},
    )


def _overlapped(digits: Digits, rows: np.ndarray, random: RandomState) -> Layers:
    """Each digit and one of another class, both shifted by up to 4 pixels on 36×36."""
    partners = rows.copy()
    while (alike := digits.classes[partners] == digits.classes[rows]).any():
        partners[alike] = random.randint(len(digits.classes), size=alike.sum())
    pairs, side = np.stack([rows, partners], axis=1), _DIGIT_SIDE + 2 * _PAIR_SHIFT
    top, left = -random.randint(2 * _PAIR_SHIFT + 1, size=(2, pairs.size))
    images = _windows(digits.images[pairs.ravel()], top, left, side)
    return Layers(images.reshape(len(rows), 2, 1, side, side), digits.classes[pairs])


def _shifted(digits: Digits, rows: np.ndarray, random: RandomState) -> Layers:
    """Each digit anywhere on 40×40 that keeps its ink in frame."""
    return Layers(_placed(digits.images[rows], random), digits.classes[rows, None])


def _warped(digits: Digits, rows: np.ndarray, random: RandomState) -> Layers:
    """Each digit stretched along both axes, sheared, turned, and then placed as in `_shifted`."""
    turn, slant, wide, tall = random.uniform(-1, 1, (4, len(rows), 1, 1))
    angle = np.deg2rad(turn * _ROTATION)
    x = np.arange(_WARPED_SIDE) - (_WARPED_SIDE - 1) / 2
    x, y = x[None, :], x[:, None]
    # Where each pixel comes from: the three steps undone, the last one first.
    x, y = np.cos(angle) * x + np.sin(angle) * y, np.cos(angle) * y - np.sin(angle) * x
    x, y = (x - slant * _SHEAR * y) / (1 + wide * _STRETCH), y / (1 + tall * _STRETCH)
    grid = torch.from_numpy(np.stack([x, y], axis=-1) * (2 / _DIGIT_SIDE))
    source = torch.from_numpy(digits.images[rows, None].astype(np.float64))
    images = F.grid_sample(source, grid, align_corners=False)[:, 0].round().byte().numpy()
    return Layers(_placed(images, random), digits.classes[rows, None])


def _placed(images: np.ndarray, random: RandomState) -> np.ndarray:
    corners = []
    for ink in (images.max(axis=2) > 0, images.max(axis=1) > 0):
        first, end = ink.argmax(axis=1), ink.shape[1] - ink[:, ::-1].argmax(axis=1)
        # Ink that is wider than the frame swaps the bounds, and then fills the frame.
        low, high = np.sort([end - _AFFINE_SIDE, first], axis=0)
        corners.append(low + (random.random_sample(len(images)) * (high - low + 1)).astype(int))
    return _windows(images, corners[0], corners[1], _AFFINE_SIDE)[:, None, None]


def _windows(images: np.ndarray, top: np.ndarray, left: np.ndarray, side: int) -> np.ndarray:
    """The square of each image [N, H, W] from its corner on, with black beyond the image."""
    padded = np.pad(images, ((0, 0), (side, side), (side, side)))
    views = np.lib.stride_tricks.sliding_window_view(padded, (side, side), axis=(1, 2))
    return views[np.arange(len(images)), top + side, left + side]
