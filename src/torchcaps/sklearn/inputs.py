"""An estimator's `X` as a network's inputs.

The steps of a pipeline may give any numbers, so they are scaled linearly and never clipped.
"""

import math
from collections.abc import Sequence

import numpy as np

from torchcaps.data import Preprocessing
from torchcaps.data.axes import channels_first
from torchcaps.data.sample import Range, Shape
from torchcaps.data.transforms.intensity import Standardise
from torchcaps.errors import TorchcapsError
from torchcaps.settings import Count, checked

# A standardised pixel that is seldom lit reaches dozens of deviations, and would dim all others.
_MAX_DEVIATIONS = 4
_OTHER_SCALE = 8  # Bytes are 255 times their fractions, and brighter pictures seldom twice as much.


def row_shape(shape: Shape, dims: int, input_shape: Sequence[int] | None) -> Shape:
    """The shape that rows of this `shape` are to be read in."""
    if dims not in (1, 2, 3):
        raise TorchcapsError(f"dims: expected 1, 2 or 3, received {dims!r}")
    if input_shape is not None:
        given = checked("input_shape", tuple[Count, ...], input_shape)
        if len(given) not in (dims, dims + 1):
            raise TorchcapsError(
                f"input_shape: with dims={dims}, expected {dims} sizes and optionally the "
                f"channels, received {input_shape!r}"
            )
        if math.prod(given) != math.prod(shape) or (len(shape) > 1 and given != shape):
            raise TorchcapsError(f"input_shape is {given}, but the rows of X have shape {shape}")
        return given
    if len(shape) == 1 and dims == 2 and (side := math.isqrt(shape[0])) ** 2 == shape[0]:
        return side, side
    if len(shape) not in (dims, dims + 1):
        raise TorchcapsError(
            f"the rows of X have shape {shape}, which with dims={dims} leaves their layout open: "
            "give input_shape, such as (3, 32, 32), for flat rows; dims=1 for signals; or dims=3 "
            "for volumes"
        )
    return shape


def arranged(X: np.ndarray, shape: Shape, dims: int, channels_last: bool | None) -> np.ndarray:
    """A view [N, C, *sizes] of rows that have `shape` or are flat."""
    return channels_first(X.reshape(len(X), *shape), "X", dims, None, channels_last)


def fit_scaling(inputs: np.ndarray, pixel_range: Range | None) -> Preprocessing:
    """Standardises each channel of signals, and brings pixels to about 0..1."""
    shape = inputs.shape[1:]
    if len(shape) == 2:
        if pixel_range is not None:
            raise TorchcapsError("pixel_range does not apply to signals, which are standardised")
        step = Standardise.fit(inputs)
        return Preprocessing(shape, mean=step.mean, deviation=step.deviation, clip=False)
    if pixel_range is None:
        low, high = float(inputs.min()), float(inputs.max())
        if low < 0:
            centre, reach = inputs.mean(dtype=float), _MAX_DEVIATIONS * inputs.std(dtype=float)
            low, high = max(low, centre - reach), min(high, centre + reach)
        pixel_range = (low, high if high > low else low + 1)
    return Preprocessing(shape, pixel_range=pixel_range, clip=False)


def peak_range(rows: np.ndarray) -> Range:
    """The highest values of the dimmest row that is not black, and of the brightest."""
    peaks = rows.max(axis=tuple(range(1, rows.ndim)))
    if _are_whole(rows):  # However dark a picture of bytes is, it has no fractions.
        return float(peaks.max()), float(peaks.max())
    return float(peaks[peaks > 0].min(initial=peaks.max())), float(peaks.max())


def check_scale(rows: np.ndarray, pixel_range: Range, peaks: Range) -> None:
    """Refuses pictures on another scale than the one of `fit`, whose rows had these `peaks`."""
    (low, high), top = pixel_range, float(rows.max())
    if top > max(low + _OTHER_SCALE * (high - low), 2 * peaks[1]):
        # A pipeline's scaler gives a few huge values too, but neither whole nor bright pictures.
        is_other = _are_whole(rows) or (low >= 0 and rows.mean(dtype=float) > 2 * high)
    else:
        is_other = 0 < top <= 1 and peaks[0] >= _OTHER_SCALE and not _are_whole(rows)
    if is_other:
        raise TorchcapsError(
            f"the values of X reach {top:g}, but those of fit ran from {low:g} to {high:g}: "
            "scale X as it was in fit, as by dividing bytes by 255"
        )


def _are_whole(rows: np.ndarray) -> bool:
    return rows.dtype.kind != "f" or bool((rows == rows.round()).all())
