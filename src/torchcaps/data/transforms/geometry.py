"""Bringing a signal, an image or a volume to a model's size.

These steps come last, and what a file said of time and space does not hold for their result.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from torchcaps.data.sample import UNIT, Sample, Shape
from torchcaps.data.transforms.content import border, framed_ink
from torchcaps.data.transforms.intensity import as_bytes, as_unit, reach, rescale

_DEFAULT_LENGTH = 8192
DEFAULT_SIDE = 224
_DEFAULT_VOXELS = 48**3
_MOST_VALUES = 2**22  # of a volume with a spacing: 161³, which trains in about 2 GB
_ODD = 8  # times by which a scan's length may differ from the median; a body is 7 heads long
_TRIMMED = 0.1  # of a volume's side, which may lie outside the field of view without a word

Millimetres = tuple[float, ...]  # along depth, height and width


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


def odd_scans(scans: Sequence[tuple[Shape, Millimetres]]) -> list[int]:
    """The indices of scans that dwarf the usual one, or that would shrink to a few voxels."""
    shapes, spacings = map(np.array, zip(*scans, strict=True))
    length, step = (
        each / np.quantile(each, 0.5, method="lower")
        for each in ((shapes[:, 1:] * spacings).max(axis=1), spacings.min(axis=1))
    )
    is_tiny = np.maximum(length, step) < 1 / _ODD  # and not just a small crop
    return np.flatnonzero((length > _ODD) | is_tiny).tolist()


def plan_grid(
    scans: Sequence[tuple[Shape, Millimetres]],
    size: Shape | None,
    spacing: Millimetres | None,
    fit: str,
) -> tuple[Shape, Millimetres]:
    """The size and the field of view for scans of these shapes and spacings.

    What is not given is chosen so that every scan fits in whole, at the median spacing if the
    memory allows.
    """
    shapes, spacings = map(np.array, zip(*scans, strict=True))
    extent = (shapes[:, 1:] * spacings).max(axis=0)
    step = np.array(spacing or np.quantile(spacings, 0.5, axis=0, method="lower"))
    if size and not spacing:
        zooms = extent / step / size
        step *= {"pad": zooms.max(), "crop": zooms.min()}.get(fit, zooms)
    elif not spacing:
        finest = step.min()  # The finest axes give way first, so few slices all stay.
        while shapes[0, 0] * np.rint(extent / step).clip(1).prod() > _MOST_VALUES:
            finest *= 1.01
            step = step.clip(finest)
    size = size or tuple(max(1, round(side)) for side in extent / step)
    return size, tuple((step * size).tolist())


@dataclass(frozen=True)
class ResizeSignal:
    """`crop` and `pad`, which keep the sampling rate."""

    length: int
    fit: str

    def apply(self, sample: Sample) -> Sample:
        signal, length = sample.values, self.length
        spare = signal.shape[1] - length
        if spare < 0:
            return sample.bare(np.pad(signal, ((0, 0), (0, -spare))))
        if spare and self.fit == "pad":
            sample = sample.with_caveat(f"recordings of more than {length:,} samples are cut short")
        start = spare // 2 if self.fit == "crop" else 0
        return sample.bare(signal[:, start : start + length])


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
        return sample.bare(np.broadcast_to(pixels, self.shape) if is_grey else pixels)


@dataclass(frozen=True)
class FrameInk:
    """Finds the ink and frames it as MNIST's digits are: light on black, or dark on white."""

    shape: Shape
    on_white: bool

    def apply(self, sample: Sample) -> Sample:
        ink = as_bytes(framed_ink(as_unit(sample.values), *self.shape[1:]))
        return sample.bare(np.broadcast_to(255 - ink if self.on_white else ink, self.shape))


@dataclass(frozen=True)
class ResizeVolume:
    """Resamples to one spacing, and centres in the field of view. The result may be bytes.

    Where either has no `spacing`, `crop` and `pad` keep the proportions in voxels.
    """

    size: Shape
    fit: str
    spacing: Millimetres | None = None

    def apply(self, sample: Sample) -> Sample:
        if self.spacing and sample.spacing:
            zooms = np.divide(sample.spacing, self.spacing)
            volume = self._zoomed(sample.values, zooms)
            kept = np.min(self.size / (zooms * sample.values.shape[1:]))
            if kept < 1 - _TRIMMED and self.fit != "crop":
                field = "×".join(f"{side:.3g}" for side in np.multiply(self.size, self.spacing))
                sample = sample.with_caveat(f"only the central {field} mm are seen")
        else:
            volume = self._fitted(sample.values)
        if any(spare := np.subtract(self.size, volume.shape[1:]).tolist()):
            margins = [(each // 2, each - each // 2) for each in spare]
            volume = np.stack([np.pad(c, margins, constant_values=c.min()) for c in volume])
        return sample.bare(rescale(volume[None], UNIT, reach(sample.values))[0])

    def _zoomed(self, volume: np.ndarray, zooms: np.ndarray) -> np.ndarray:
        for axis, (side, zoom) in enumerate(zip(self.size, zooms, strict=True), 1):
            present = volume.shape[axis]
            length = max(1, int(present * zoom + 0.05))  # headers round their spacings
            if length != present:
                kept = min(length, side)
                volume = _resampled(volume, axis, kept, max(0, present - kept / zoom) / 2)
            elif length > side:  # whole voxels are cut off, so that none is blurred
                volume = volume.take(np.arange(side) + (present - side) // 2, axis)
        return volume

    def _fitted(self, volume: np.ndarray) -> np.ndarray:
        zooms = np.divide(self.size, volume.shape[1:])
        for axis, side in enumerate(self.size, 1):
            present = volume.shape[axis]
            if self.fit == "pad":
                volume = _resampled(volume, axis, max(1, round(present * zooms.min())))
            else:
                margin = max(0, present - side / zooms.max()) / 2 if self.fit == "crop" else 0
                volume = _resampled(volume, axis, side, margin)
        return volume


@dataclass(frozen=True)
class ResizeLinearly:
    """Stretches along each axis, and clips nothing."""

    size: Shape

    def apply(self, sample: Sample) -> Sample:
        values = sample.values
        for axis, side in enumerate(self.size, 1):
            values = _resampled(values, axis, side)
        return sample.bare(values)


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
        resized = resized.clip(*reach(plane))
    if fit != "pad":
        return resized
    canvas = np.full((height, width), np.median(border(plane)), plane.dtype)
    top, left = (height - size[1]) // 2, (width - size[0]) // 2
    canvas[top : top + size[1], left : left + size[0]] = resized
    return canvas
