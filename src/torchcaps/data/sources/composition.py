"""Making MultiMNIST and a likeness of affNIST from digits of 28×28.

The draws come from `RandomState`, whose stream is frozen, so a seed's test set never changes.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import RandomState

from torchcaps.data.manifest import Layers

DIGIT_SIDE = 28
_PAIR_SHIFT = 4
_AFFINE_SIDE = 40
_WARPED_SIDE = 56  # Holds every warp of a whole 28×28 image.
_ROTATION, _SHEAR, _STRETCH = 20.0, 0.2, 0.2


class Digits(NamedTuple):
    """One split of the source."""

    images: np.ndarray  # Bytes [N, 28, 28].
    classes: np.ndarray  # Indices [N] into the names.
    names: tuple[str, ...]


def overlapped(digits: Digits, rows: np.ndarray, random: RandomState) -> Layers:
    """Each digit and one of another class, both shifted by up to 4 pixels on 36×36."""
    partners = rows.copy()
    while (alike := digits.classes[partners] == digits.classes[rows]).any():
        partners[alike] = random.randint(len(digits.classes), size=alike.sum())
    pairs, side = np.stack([rows, partners], axis=1), DIGIT_SIDE + 2 * _PAIR_SHIFT
    top, left = -random.randint(2 * _PAIR_SHIFT + 1, size=(2, pairs.size))
    images = _windows(digits.images[pairs.ravel()], top, left, side)
    return Layers(images.reshape(len(rows), 2, 1, side, side), digits.classes[pairs])


def shifted(digits: Digits, rows: np.ndarray, random: RandomState) -> Layers:
    """Each digit anywhere on 40×40 that keeps its ink in frame."""
    return Layers(_placed(digits.images[rows], random), digits.classes[rows, None])


def warped(digits: Digits, rows: np.ndarray, random: RandomState) -> Layers:
    """Each digit stretched along both axes, sheared and turned, and then placed as in `shifted`."""
    turn, slant, wide, tall = random.uniform(-1, 1, (4, len(rows), 1, 1))
    angle = np.deg2rad(turn * _ROTATION)
    x = np.arange(_WARPED_SIDE) - (_WARPED_SIDE - 1) / 2
    x, y = x[None, :], x[:, None]
    # Where each pixel comes from: the three steps undone, the last one first.
    x, y = np.cos(angle) * x + np.sin(angle) * y, np.cos(angle) * y - np.sin(angle) * x
    x, y = (x - slant * _SHEAR * y) / (1 + wide * _STRETCH), y / (1 + tall * _STRETCH)
    grid = torch.from_numpy(np.stack([x, y], axis=-1) * (2 / DIGIT_SIDE))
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
