"""Bringing a signal, an image or a volume to a model's size.

These steps come last, and what a file said of time and space does not hold for their result.
"""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from PIL import Image

from torchcaps.data.sample import UNIT, Sample, Shape
from torchcaps.data.transforms.content import border, framed_ink
from torchcaps.data.transforms.intensity import as_bytes, as_unit, rescale

_DEFAULT_LENGTH = 8192
DEFAULT_SIDE = 224
_DEFAULT_VOXELS = 48**3


def default_size(sizes: Counter[Shape], fit: str) -> Shape:
    """The size of most inputs, or else the median of each side, but one that a CPU trains on."""
    size, count = sizes.most_common(1)[0]
    if 2 * count <= sizes.total():
        size = tuple(map(int, np.median(list(sizes.elements()), axis=0)))
    if len(size) == 1:
        return (min(*(max(sizes) if fit == "pad" else size), _DEFAULT_LENGTH),)
    if len(size) == 2:
        return tuple(max(1, round(side * min(1, DEFAULT_SIDE / max(size)))) for side in size)
    longest = max(size)  # The longest sides give way first, so few slices all stay.
    while math.prod(min(side, longest) for side in size) > _DEFAULT_VOXELS:
        longest -= 1
    return tuple(min(side, longest) for side in size)


def _resized(sample: Sample, values: np.ndarray) -> Sample:
    return Sample(values, name=sample.name, notes=sample.notes, caveats=sample.caveats)


@dataclass(frozen=True)
class ResizeSignal:
    """`crop` and `pad`, which keep the sampling rate."""

    length: int
    fit: str

    def apply(self, sample: Sample) -> Sample:
        signal, length = sample.values, self.length
        spare = signal.shape[1] - length
        if spare < 0:
            return _resized(sample, np.pad(signal, ((0, 0), (0, -spare))))
        if spare and self.fit == "pad":
            sample = sample.with_caveat(f"recordings of more than {length:,} samples are cut short")
        start = spare // 2 if self.fit == "crop" else 0
        return _resized(sample, signal[:, start : start + length])


@dataclass(frozen=True)
class ResizeImage:
    """Bytes stay bytes. `pad` fills with the colour of the border."""

    shape: Shape
    fit: str

    def apply(self, sample: Sample) -> Sample:
        pixels, (_, height, width) = sample.values, self.shape
        if pixels.shape[1:] != (height, width):
            pixels = np.stack([_resize(plane, height, width, self.fit) for plane in pixels])
        is_grey = len(pixels) < self.shape[0]
        return _resized(sample, np.broadcast_to(pixels, self.shape) if is_grey else pixels)


@dataclass(frozen=True)
class FrameInk:
    """Finds the ink and frames it as MNIST's digits are: light on black, or dark on white."""

    shape: Shape
    on_white: bool

    def apply(self, sample: Sample) -> Sample:
        ink = as_bytes(framed_ink(as_unit(sample.values), *self.shape[1:]))
        return _resized(sample, np.broadcast_to(255 - ink if self.on_white else ink, self.shape))


@dataclass(frozen=True)
class ResizeVolume:
    """`crop` and `pad` keep the proportions in voxels. The result is bytes if they hold it."""

    size: Shape
    fit: str

    def apply(self, sample: Sample) -> Sample:
        volume = sample.values
        zooms = np.divide(self.size, volume.shape[1:])
        for axis, side in enumerate(self.size, 1):
            present = volume.shape[axis]
            if self.fit == "pad":
                volume = _resampled(volume, axis, max(1, round(present * zooms.min())))
            else:
                margin = max(0, present - side / zooms.max()) / 2 if self.fit == "crop" else 0
                volume = _resampled(volume, axis, side, margin)
        if any(spare := np.subtract(self.size, volume.shape[1:]).tolist()):
            margins = [(each // 2, each - each // 2) for each in spare]
            volume = np.stack([np.pad(c, margins, constant_values=c.min()) for c in volume])
        return _resized(sample, rescale(volume[None], UNIT)[0])


@dataclass(frozen=True)
class ResizeLinearly:
    """Stretches along each axis, and clips nothing."""

    size: Shape

    def apply(self, sample: Sample) -> Sample:
        values = sample.values
        for axis, side in enumerate(self.size, 1):
            values = _resampled(values, axis, side)
        return _resized(sample, values)


def _resampled(values: np.ndarray, axis: int, size: int, margin: float = 0) -> np.ndarray:
    """Float32 values at another `size` along an axis, without a `margin` at either end.

    The filter is linear, and widens when it shrinks, so that fast changes do not alias.
    """
    if values.shape[axis] == size and not margin:
        return values
    moved = np.moveaxis(values, axis, -1)
    lines = Image.fromarray(np.ascontiguousarray(moved).reshape(-1, moved.shape[-1]))
    box = (margin, 0, lines.width - margin, lines.height)
    resized = np.array(lines.resize((size, lines.height), Image.Resampling.BILINEAR, box))
    return np.moveaxis(resized.reshape(*moved.shape[:-1], size), -1, axis)


def _resize(plane: np.ndarray, height: int, width: int, fit: str) -> np.ndarray:
    rows, columns = plane.shape
    box = (0.0, 0.0, float(columns), float(rows))
    size = (width, height)
    if fit == "crop":
        zoom = max(height / rows, width / columns)
        top, left = max(0, (rows - height / zoom) / 2), max(0, (columns - width / zoom) / 2)
        box = (left, top, columns - left, rows - top)
    elif fit == "pad":
        zoom = min(height / rows, width / columns)
        size = (max(1, round(columns * zoom)), max(1, round(rows * zoom)))
    # Pillow widens the filter when it shrinks, so thin strokes are averaged and not dropped.
    resized = np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR, box))
    if resized.dtype != np.uint8:
        resized = resized.clip(0, 1)
    if fit != "pad":
        return resized
    canvas = np.full((height, width), np.median(border(plane)), plane.dtype)
    top, left = (height - size[1]) // 2, (width - size[0]) // 2
    canvas[top : top + size[1], left : left + size[0]] = resized
    return canvas
