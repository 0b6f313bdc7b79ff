"""Volumes [C,D,H,W]: their layout, their intensities, and bringing them to a model's size."""

import math
from collections.abc import Sequence

import numpy as np

from torchcaps.data.fitting import resampled
from torchcaps.data.pixels import BYTE, UNIT, Range, extremes
from torchcaps.data.remarks import remark
from torchcaps.errors import TorchcapsError

_DEFAULT_VOXELS = 48**3
_HOUNSFIELD: Range = (-1000.0, 1000.0)  # air to dense bone
_KNEE = 0.75  # where a scan's 99.5th percentile lands


def as_volumes(
    batch: np.ndarray, where: object, channels: int | None = None, last: bool | None = None
) -> np.ndarray:
    """View [N,D,H,W], [N,C,D,H,W] or [N,D,H,W,C] as [N,C,D,H,W]."""
    shape = batch.shape[1:]
    if len(shape) == 4:
        if last is None:
            ends = (shape[0], shape[-1])
            last = shape[0] != channels if channels in ends else shape[-1] < min(shape[0], 5)
        batch = np.moveaxis(batch, -1, 1) if last else batch
    elif len(shape) == 3:
        batch = batch[:, None]
    if batch.ndim != 5 or min(batch.shape[2:]) < 2:
        raise TorchcapsError(
            f"{where}: with --dims 3 a volume has shape (depth, height, width), each above 1, "
            f"after any channels; but this has shape {shape}"
        )
    return batch


def default_size(typical: Sequence[int]) -> tuple[int, ...]:
    """A size that a CPU trains on. The longest sides give way first, so few slices all stay."""
    longest = max(typical)
    while math.prod(min(side, longest) for side in typical) > _DEFAULT_VOXELS:
        longest -= 1
    return tuple(min(side, longest) for side in typical)


def shared_range(seen: Sequence[Range], are_bytes: bool) -> Range | None:
    """The scale that volumes with these extremes share; None if, as in MRI, each has its own."""
    lows, highs = np.transpose(seen)
    if lows.min() >= 0 and highs.max() <= 1:
        return UNIT
    if are_bytes:
        return BYTE
    # CT has air at -1000, and often a fill outside the scanner's circle, down to -3024.
    return _HOUNSFIELD if np.mean((lows > -4000) & (lows < -800)) > 0.5 else None


def scaled(volume: np.ndarray, scale: Range | None, where: object) -> np.ndarray:
    """Intensities as float32 in 0..1: by a shared scale, or else each channel by its own."""
    low, high = extremes(volume, where)
    if scale is None:
        return np.stack([_by_own_scale(channel) for channel in volume])
    if scale in (UNIT, BYTE):  # which stand in for each other, as in images
        if volume.dtype == np.uint8 and high > 1:
            scale = BYTE
        elif volume.dtype.kind in "bf" and low >= 0 and high <= 1:
            scale = UNIT
    unit = volume.astype(np.float32)
    unit -= scale[0]
    unit /= scale[1] - scale[0]
    span = (high - low) / (scale[1] - scale[0])
    is_outside = low >= scale[1] or high <= scale[0] or (scale in (UNIT, BYTE) and span > 2)
    if span and (span < 0.01 or is_outside):
        remark(f"the intensities hardly fit the scale of {scale[0]:g} to {scale[1]:g}", where)
    return unit.clip(0, 1, out=unit)


def _by_own_scale(channel: np.ndarray) -> np.ndarray:
    """Linear up to the 99.5th percentile. Brighter voxels, maybe a lesion, are only compressed."""
    unit = channel.astype(np.float32)
    unit -= unit.min()
    unit /= float(np.quantile(unit, 0.995)) or float(unit.max()) or 1
    bright = unit > 1
    excess = (unit[bright] - 1) * (_KNEE / (1 - _KNEE))
    unit *= _KNEE
    unit[bright] = 1 - (1 - _KNEE) / (1 + excess)
    return unit


def fit_volume(volume: np.ndarray, size: Sequence[int], fit: str) -> np.ndarray:
    """Float32 [C,d,h,w] at another size. `crop` and `pad` keep its proportions in voxels."""
    zooms = np.divide(size, volume.shape[1:])
    for axis, side in enumerate(size, 1):
        present = volume.shape[axis]
        if fit == "pad":
            volume = resampled(volume, axis, max(1, round(present * zooms.min())))
        else:
            margin = max(0, present - side / zooms.max()) / 2 if fit == "crop" else 0
            volume = resampled(volume, axis, side, margin)
    if any(spare := np.subtract(size, volume.shape[1:]).tolist()):
        margins = [(each // 2, each - each // 2) for each in spare]
        volume = np.stack([np.pad(each, margins, constant_values=each.min()) for each in volume])
    return volume.clip(0, 1)
