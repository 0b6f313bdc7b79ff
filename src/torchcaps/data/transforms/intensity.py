"""Which values are black and white, or a signal's zero and one.

After these steps an image is bytes, or float32 with black at 0 and white at 1; a volume or a
signal is float32.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from torchcaps.data.axes import extremes
from torchcaps.data.sample import BYTE, UNIT, WORD, Range, Sample
from torchcaps.errors import TorchcapsError

_USUAL = (UNIT, BYTE, WORD)
_OVERSHOOT = 0.1  # cubic resampling leaves floats a little outside their range
HOUNSFIELD: Range = (-1000.0, 1000.0)  # air to dense bone
_METAL = 2.04  # 3071 HU, where most scanners end
_KNEE = 0.75  # where a scan's 99.5th percentile lands
_FAR = 16  # spans beyond a scale, from where values must be in another unit
_UNLIKE = 20  # times by which the ranges of volumes differ if they have no unit in common
_SAMPLED = 100_000  # values that tell the bulk of an input
_CONVERT = "convert it to training's type and range, or train with a pixel_range for such values"


class Spread(NamedTuple):
    """The extremes of some values, and those of their bulk: without outliers and padding."""

    low: float
    high: float
    bulk_low: float
    bulk_high: float
    is_ct: bool

    @classmethod
    def of(cls, values: np.ndarray, where: object) -> Self:
        low, high = extremes(values, where)
        some = values.flat[:: values.size // _SAMPLED | 1].astype(np.float64)
        inner = some[some > low]
        bulk = np.quantile(inner, [0.005, 0.995], method="nearest") if inner.size else (low, high)
        has_tissue = high > -200 and bulk[1] < 4000
        is_ct = low < -950 and has_tissue and _ends_at_air(some, inner)
        return cls(low, high, float(bulk[0]), float(bulk[1]), bool(is_ct))


def _ends_at_air(values: np.ndarray, inner: np.ndarray) -> bool:
    """Whether values pile up at -1000 or at their least, as air and a fill do, with few below."""
    air = values.size - inner.size + (np.abs(inner + 1000) <= 50).sum()
    return bool(air > 2 + 0.01 * values.size and (inner < -1050).sum() < air / 4)


def shared_range(spreads: Sequence[Spread], *, are_bytes: bool) -> Range:
    """The one scale for training inputs with these values."""
    if 2 * sum(each.is_ct for each in spreads) > len(spreads):
        return HOUNSFIELD
    lows, highs, _, bulk_highs, _ = np.transpose(spreads)
    # A stray value in one input must not dim all the others, and is kept above white.
    usual = max(np.quantile(highs, 0.9, method="lower"), bulk_highs.max())
    highs = highs[highs - lows.min() <= 4 * (usual - lows.min())]
    seen = float(lows.min()), float(highs.max(initial=usual))
    scale = ScaleImage.fit(seen).pixel_range
    is_dim = not are_bytes and scale[0] == 0 < seen[1] < scale[1] / 8
    return (0.0, seen[1]) if is_dim else scale


def have_unlike_ranges(spreads: Sequence[Spread]) -> bool:
    """Whether volumes differ as only those without a unit do, and not just by a few voxels."""
    lows, highs, _, bulk_highs, _ = np.transpose(spreads)
    for spans in highs - lows, bulk_highs - lows:
        spans = np.sort(spans[spans > 0])
        rare = len(spans) // 100
        if not len(spans) or spans[-1 - rare] <= _UNLIKE * spans[rare]:
            return False
    return True


@dataclass(frozen=True)
class ScaleImage:
    """Brings an image to 0..1, by the scale that it states or else by that of training.

    The scale never depends on other images. It follows from the type of the values, and those
    that do not fit it are refused. Only where training's type is unknown do the values choose.
    """

    pixel_range: Range
    pixel_type: str | None = None
    extrapolate: bool = False
    windows: bool = False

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
        if self.windows and sample.window:
            return sample.bare(rescale(sample.values[None], sample.window)[0])
        scale = sample.scale or self.scale_of(sample.values, sample.name)
        if scale == BYTE and sample.values.dtype == np.uint8:
            return sample
        return sample.bare(rescale(sample.values[None], scale, self.bounds(scale))[0])

    def bounds(self, scale: Range) -> Range:
        """What values on this scale are held to once it is 0..1."""
        if not self.extrapolate:
            return UNIT
        return (0.0, _METAL) if scale == HOUNSFIELD else (-_FAR, 1 + _FAR)

    def scale_of(self, pixels: np.ndarray, name: str) -> Range:
        """That of values which state none."""
        scales = self._scales(pixels.dtype)
        if self._may_be_binary(pixels[None], scales):
            if self.pixel_type == "float":
                raise TorchcapsError(
                    f"{name} holds only the integers 0 and 1, so it is binary or nearly black, and "
                    "training had floats in 0..1; give it as such floats too"
                )
            return UNIT
        if scales[0] == BYTE and pixels.dtype == np.uint8:
            return BYTE
        seen = low, high = extremes(pixels, name)
        if self._stands_in(WORD, scales) and 0 < high < 2**12:
            raise TorchcapsError(
                f"{name} has 16-bit pixels up to {high:g}, so it is dark or uses fewer bits, and "
                f"training had no such pixels; {_CONVERT}"
            )
        if self._stands_in(UNIT, scales) and high > 1 and not (pixels % 1).any():
            scales = [self.pixel_range]  # Whole numbers are no fractions, whatever holds them.
        for scale in scales:
            if self._holds(scale, seen, pixels.dtype):
                return scale
            if self._is_own(scale, pixels.dtype):  # A few stray values change no scale.
                bulk = Spread.of(pixels, name)[2:4]
                if self._holds(scale, bulk, pixels.dtype):
                    return scale
        trained = "{:g} to {:g}".format(*self.pixel_range)
        if self._stands_in(scales[0], scales):
            trained += " in another type, which for this one means {:g} to {:g}".format(*scales[0])
        raise TorchcapsError(
            f"{name} has {pixels.dtype.name} pixels from {low:g} to {high:g}, but training pixels "
            f"run from {trained}; {_CONVERT}"
        )

    def shared_scale(self, batch: np.ndarray) -> Range | None:
        """The scale that `apply` takes for each of these images, if their extremes show that."""
        scales, seen = self._scales(batch.dtype), (float(batch.min()), float(batch.max()))
        is_shown = self._holds(scales[0], seen, batch.dtype) and not self._stands_in(WORD, scales)
        return scales[0] if is_shown and not self._may_be_binary(batch, scales) else None

    def _may_be_binary(self, batch: np.ndarray, scales: list[Range]) -> bool:
        """Whether, after training on 0..1, an image that its type makes bytes ends at 1."""
        if self.pixel_range != UNIT or not self._stands_in(BYTE, scales):
            return False
        return bool((batch.reshape(len(batch), -1).max(axis=1) == 1).any())

    @property
    def _trained_type(self) -> str | None:
        """If it is known. With `windows` and no type, training had bytes or stated scales."""
        return self.pixel_type or ("uint8" if self.windows else None)

    def _stands_in(self, scale: Range, scales: list[Range]) -> bool:
        """Whether a type has given this scale in place of training's."""
        return bool(self._trained_type) and scales == [scale] and scale != self.pixel_range

    def _is_own(self, scale: Range, dtype: np.dtype) -> bool:
        """Whether values of this type surely are on this scale, as those of training were."""
        if scale != self.pixel_range or self.pixel_type is None:
            return False
        return scale not in _USUAL or self.pixel_type in (pixel_type(dtype), "mixed")

    def _scales(self, dtype: np.dtype) -> list[Range]:
        """Those that values of this type may have, the likeliest first."""
        trained, kind = self.pixel_range, pixel_type(dtype)
        if dtype.kind == "b":
            return [UNIT]
        if self._trained_type:
            return [self._scale_by_type(dtype)]
        if kind == "uint8":
            return [trained, BYTE] if trained[1] - trained[0] < 255 else [BYTE]
        if trained not in _USUAL:
            return [trained]
        return [UNIT, trained, BYTE] if kind == "float" else [trained, BYTE, WORD]

    def _scale_by_type(self, dtype: np.dtype) -> Range:
        trained, kind = self.pixel_range, pixel_type(dtype)
        if kind == self._trained_type:
            return trained
        if kind == "uint8":
            has_few_levels = trained[0] >= 0 and 1 < trained[1] < 255
            return trained if has_few_levels else BYTE
        if trained not in _USUAL or self._trained_type == "mixed":
            return trained
        if kind == "float":
            return UNIT
        if (trained, self._trained_type) in ((BYTE, "uint8"), (UNIT, "float")):
            return WORD if dtype.name == "uint16" else BYTE
        return trained

    def _holds(self, scale: Range, seen: Range, dtype: np.dtype) -> bool:
        if self._is_own(scale, dtype):
            return _within(seen, scale, _FAR)
        if scale not in _USUAL:  # Other images often exceed measured extremes, but not this far.
            return _within(seen, scale, 1.3)
        # Values around zero fit into any wide scale, but are no bytes.
        is_centred = scale != UNIT and seen[0] < 0 and not _within(seen, (0.0, seen[1]))
        return _within(seen, scale) and not is_centred


def pixel_type(dtype: np.dtype) -> str:
    """What a type tells about the scale of its values."""
    return "uint8" if dtype == np.uint8 else "float" if dtype.kind == "f" else "integer"


@dataclass(frozen=True)
class ScaleVolume:
    """Brings a volume to 0..1 by the set's scale or, where that is None, by its own."""

    shared: ScaleImage | None

    def apply(self, sample: Sample) -> Sample:
        volume, shared = sample.values, self.shared
        if shared is None:
            if sample.scale:
                return ScaleVolume(ScaleImage(sample.scale)).apply(sample)
            return replace(sample, values=np.stack([_by_own_scale(each) for each in volume]))
        stated = sample.scale or (sample.window if shared.windows else None)
        scale, (low, high) = stated or shared.pixel_range, extremes(volume, sample.name)
        if shared.pixel_type:
            if not stated and scale in _USUAL and shared.pixel_type != "mixed":
                scale = shared.scale_of(volume, sample.name)
        elif scale in (UNIT, BYTE):  # Without the type of training's, only the values can tell.
            if volume.dtype == np.uint8 and high > 1:
                scale = BYTE
            elif volume.dtype.kind in "bf" and low >= 0 and high <= 1:
                scale = UNIT
        unit = volume.astype(np.float32)
        unit -= scale[0]
        unit /= scale[1] - scale[0]
        span = (high - low) / (scale[1] - scale[0])
        is_outside = low >= scale[1] or high <= scale[0] or (scale in (UNIT, BYTE) and span > 2)
        # What is not clipped loses nothing, unless it was normalised before or is in another unit.
        is_far = scale != HOUNSFIELD and not _within((low, high), scale, _FAR)
        is_faint = span < (0.001 if shared.extrapolate else 0.01)
        if span and (is_faint or (is_far if shared.extrapolate else is_outside)):
            ends = f"{scale[0]:g} to {scale[1]:g}"
            sample = sample.with_caveat(f"the intensities hardly fit the scale of {ends}")
        return replace(sample, values=unit.clip(*shared.bounds(scale), out=unit), scale=None)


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


def _within(seen: Range, scale: Range, spans: float = _OVERSHOOT) -> bool:
    slack = spans * (scale[1] - scale[0])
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


def reach(values: np.ndarray) -> Range:
    """0..1, widened to hold these values: what rounding errors of their averages are held to."""
    return min(0.0, float(values.min())), max(1.0, float(values.max()))


def rescale(batch: np.ndarray, scale: Range, bounds: Range = UNIT) -> np.ndarray:
    """Bytes if they hold every image of the batch exactly, else float32 within the `bounds`."""
    if batch.dtype == np.uint8 and scale == BYTE:
        return batch
    unit = ((batch.astype(np.float64) - scale[0]) / (scale[1] - scale[0])).clip(*bounds)
    levels = np.rint(unit * 255).clip(0, 255)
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
    if pixels.dtype == np.uint8:
        return pixels
    return np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)
