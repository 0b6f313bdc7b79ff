"""Which values are black and white, or a signal's zero and one.

After these steps an image is bytes, or float32 in 0..1; a volume or a signal is float32.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from torchcaps.data.axes import extremes
from torchcaps.data.sample import BYTE, UNIT, WORD, Range, Sample
from torchcaps.errors import TorchcapsError

_USUAL = (UNIT, BYTE, WORD)
_OVERSHOOT = 0.1  # cubic resampling leaves floats a little outside their range
_HOUNSFIELD: Range = (-1000.0, 1000.0)  # air to dense bone
_KNEE = 0.75  # where a scan's 99.5th percentile lands


@dataclass(frozen=True)
class ScaleImage:
    """Brings an image to 0..1, by the scale that it states or else by that of training.

    The scale never depends on other images. Values of the type of training's get its scale. For
    others the usual scales stand in for each other, and an unusual one is applied as it is.
    """

    pixel_range: Range
    pixel_type: str | None = None

    @classmethod
    def fit(cls, seen: Range) -> Self:
        """The usual scale that holds these extremes of the training pixels, else themselves."""
        low, high = seen
        scales = [UNIT, (-1.0, 1.0)]
        if low < -_OVERSHOOT * high or low == high < 0:
            own = (low, high) if low < high else (low, 0.0)
        else:
            own, scales = (0.0, high), [*scales, BYTE, (0.0, 1023.0), (0.0, 4095.0), WORD]
        return cls(next((scale for scale in scales if _within(seen, scale)), own))

    def apply(self, sample: Sample) -> Sample:
        scale = sample.scale or self._own_scale(sample.values, sample.name)
        return replace(sample, values=rescale(sample.values[None], scale)[0], scale=None)

    def _own_scale(self, pixels: np.ndarray, name: str) -> Range:
        seen = low, high = extremes(pixels, name)
        for scale in self._scales(pixels.dtype):
            if self._holds(scale, seen, pixels.dtype):
                return scale
        trained = "{:g} to {:g}".format(*self.pixel_range)
        raise TorchcapsError(
            f"{name} has pixels from {low:g} to {high:g}, but training pixels run from {trained}"
        )

    def shared_scale(self, batch: np.ndarray) -> Range | None:
        """The scale that `apply` takes for each of these images, if their extremes show that."""
        scale, seen = self._scales(batch.dtype)[0], (float(batch.min()), float(batch.max()))
        return scale if self._holds(scale, seen, batch.dtype) else None

    def _scales(self, dtype: np.dtype) -> list[Range]:
        """Those that values of this type may have, the likeliest first."""
        trained, kind = self.pixel_range, pixel_type(dtype)
        if dtype.kind == "b":
            return [UNIT]
        if kind == "uint8":
            is_small = trained[1] - trained[0] < 255 and (trained != UNIT or not self.pixel_type)
            return [trained, BYTE] if is_small or kind == self.pixel_type else [BYTE]
        if trained not in _USUAL:
            return [trained]
        if kind == "float":
            return [trained, BYTE] if kind == self.pixel_type else [UNIT, trained, BYTE]
        were_fractions = (trained, self.pixel_type) == (UNIT, "float")
        return [BYTE, WORD] if were_fractions else [trained, BYTE, WORD]

    def _holds(self, scale: Range, seen: Range, dtype: np.dtype) -> bool:
        if scale not in _USUAL:  # Other images often exceed measured extremes, but not this far.
            span = scale[1] - scale[0]
            return _within(seen, (scale[0] - span, scale[1] + span))
        is_own = (scale, pixel_type(dtype)) == (self.pixel_range, self.pixel_type)
        # Values around zero fit into any wide scale, but are no bytes.
        is_centred = scale != UNIT and seen[0] < 0 and not _within(seen, (0.0, seen[1]))
        return _within(seen, scale) and (is_own or not is_centred)


def pixel_type(dtype: np.dtype) -> str:
    """What a type tells about the scale of its values."""
    return "uint8" if dtype == np.uint8 else "float" if dtype.kind == "f" else "integer"


@dataclass(frozen=True)
class ScaleVolume:
    """Brings a volume to 0..1 by the set's scale or, where that is None, by its own."""

    pixel_range: Range | None

    @classmethod
    def fit(cls, seen: Sequence[Range], are_bytes: bool) -> Self:
        """The scale that volumes with these extremes share; None if, as in MRI, they do not."""
        lows, highs = np.transpose(seen)
        if lows.min() >= 0 and highs.max() <= 1:
            return cls(UNIT)
        if are_bytes:
            return cls(BYTE)
        # CT has air at -1000, and often a fill outside the scanner's circle, down to -3024.
        return cls(_HOUNSFIELD if np.mean((lows > -4000) & (lows < -800)) > 0.5 else None)

    def apply(self, sample: Sample) -> Sample:
        volume, scale = sample.values, sample.scale or self.pixel_range
        if scale is None:
            return replace(sample, values=np.stack([_by_own_scale(each) for each in volume]))
        low, high = extremes(volume, sample.name)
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
            ends = f"{scale[0]:g} to {scale[1]:g}"
            sample = sample.with_caveat(f"the intensities hardly fit the scale of {ends}")
        return replace(sample, values=unit.clip(0, 1, out=unit), scale=None)


@dataclass(frozen=True)
class Standardise:
    """Subtracts a number from each channel and divides by another. Nothing is clipped."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @classmethod
    def fit(cls, signals: Iterable[np.ndarray]) -> Self:
        """Each channel's mean and deviation over all samples; 1 for a constant one's."""
        count, origin, sums = 0, None, np.float64(0)
        for signal in signals:
            if origin is None:  # sums from here keep their precision under a large offset
                origin = signal[:, :1].astype(np.float64)
            moved = signal - origin
            count, sums = count + signal.shape[1], sums + np.stack([moved, moved**2]).sum(axis=2)
        assert origin is not None
        first, second = np.divide(sums, count)
        deviation = np.sqrt((second - first**2).clip(0))
        deviation[deviation == 0] = 1
        return cls(tuple((origin[:, 0] + first).tolist()), tuple(deviation.tolist()))

    def apply(self, sample: Sample) -> Sample:
        return replace(sample, values=self.scaled(sample.values), units=())

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """Signals [...,C,L], or with a single mean any array, as float32."""
        moved = values.astype(np.float64) - np.array(self.mean)[:, None]
        return (moved / np.array(self.deviation)[:, None]).astype(np.float32)

    def invert(self, values: np.ndarray) -> np.ndarray:
        """Signals [...,C,L] in their own units again."""
        return values * np.array(self.deviation)[:, None] + np.array(self.mean)[:, None]


@dataclass(frozen=True)
class Negate:
    """Light and dark change places, and a signal is mirrored about its mean."""

    def apply(self, sample: Sample) -> Sample:
        values = sample.values
        white = 255 if values.dtype == np.uint8 else 1
        return replace(sample, values=-values if values.ndim == 2 else white - values)


def _within(seen: Range, scale: Range) -> bool:
    slack = _OVERSHOOT * (scale[1] - scale[0])
    return scale[0] - slack <= seen[0] and seen[1] <= scale[1] + slack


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


def rescale(batch: np.ndarray, scale: Range) -> np.ndarray:
    """Bytes if they hold every image of the batch exactly, else float32 in 0..1."""
    if batch.dtype == np.uint8 and scale == BYTE:
        return batch
    unit = ((batch.astype(np.float64) - scale[0]) / (scale[1] - scale[0])).clip(0, 1)
    levels = np.rint(unit * 255)
    # Bytes that were divided by 255 get their exact values back, image by image.
    exact = np.abs(unit * 255 - levels).reshape(len(batch), -1).max(axis=1) < 1e-3
    if exact.all():
        return levels.astype(np.uint8)
    result = unit.astype(np.float32)
    result[exact] = as_unit(levels[exact].astype(np.uint8))
    return result


def as_unit(batch: np.ndarray) -> np.ndarray:
    """Stored pixels as a new contiguous float32 array in 0..1."""
    result = batch.astype(np.float32, order="C")
    if batch.dtype == np.uint8:
        result /= 255
    return result


def as_bytes(pixels: np.ndarray) -> np.ndarray:
    """Stored pixels, rounded to 256 levels."""
    return pixels if pixels.dtype == np.uint8 else np.rint(pixels * 255).astype(np.uint8)
