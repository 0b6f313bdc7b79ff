"""Arrays as inputs: which axis holds the channels, and which values are allowed."""

import math
from typing import Any

import numpy as np
import torch

from torchcaps.data.sample import Range, Shape
from torchcaps.errors import TorchcapsError
from torchcaps.messages import NOUNS

_OTHER_DIMS = "signals are read with --dims 1 (dims=1), and volumes with --dims 3 (dims=3)"


def as_array(values: Any, where: object) -> np.ndarray:
    """A tensor, a list or an array as an array, not copied if that can be avoided."""
    if isinstance(values, torch.Tensor):
        tensor = values.detach().cpu()
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    try:
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TorchcapsError(f"{where} cannot be made into an array: {error}") from error


def check_numeric(dtype: np.dtype, where: object) -> None:
    if dtype.kind not in "buif":
        raise TorchcapsError(f"{where}: inputs must be numbers, but their type is {dtype}")


def extremes(values: np.ndarray, where: object) -> Range:
    """The least and the greatest value, which must be finite."""
    low, high = float(values.min()), float(values.max())
    if not math.isfinite(high - low):
        raise TorchcapsError(f"{where} has a pixel that is NaN or infinite")
    return low, high


def checked(values: np.ndarray, where: object, dims: int) -> np.ndarray:
    """One input, channels first, if it is finite; a signal loses the NaNs that pad its end."""
    check_numeric(values.dtype, where)
    if values.ndim != dims + 1:
        raise TorchcapsError(f"{where} has shape {values.shape}, not channels and {dims} sizes")
    if dims == 3 and min(values.shape[1:]) < 2:
        raise TorchcapsError(
            f"{where}: with --dims 3 each side is above 1, but it has shape {values.shape}"
        )
    if values.dtype.kind != "f" or np.isfinite(values).all():
        return values
    if dims != 1:
        extremes(values, where)
    recorded = np.flatnonzero(~np.isnan(values).all(axis=0))
    if not len(recorded):
        raise TorchcapsError(f"{where} has no samples: all its values are missing (NaN)")
    signal = values[:, : recorded[-1] + 1]
    if len(gaps := np.argwhere(~np.isfinite(signal.T))):
        sample, channel = gaps[0]
        what = "a gap (NaN)" if np.isnan(signal[channel, sample]) else "an infinite value"
        place = f" of channel {channel + 1}" if len(signal) > 1 else ""
        raise TorchcapsError(
            f"{where} has {what} at sample {sample + 1:,}{place}; only its end may be missing"
        )
    return signal


def channels_first(
    batch: np.ndarray, where: object, dims: int, expected: Shape | None, last: bool | None
) -> np.ndarray:
    """View a batch as [N, C, *sizes]. The `expected` shape and `last` settle what is open."""
    check_numeric(batch.dtype, where)
    shape = batch.shape[1:]
    if dims == 2 and len(shape) == 1:  # rows of pixels
        sides = image_sides(shape[0], where, expected)
        channels = shape[0] // math.prod(sides)
        if channels > 1 and last is None:
            raise _open(where, shape, dims)
        batch = batch.reshape(len(batch), *((*sides, channels) if last else (channels, *sides)))
    elif len(shape) == dims:
        return batch[:, None]
    elif len(shape) != dims + 1:
        raise TorchcapsError(
            f"{where}: with --dims {dims}, an input has {dims} sizes after any channels, but this "
            f"has shape {shape}; {_OTHER_DIMS}"
        )
    elif last is None:
        last = _has_channels_last(shape, where, expected)
    return np.moveaxis(batch, -1, 1) if last else batch


def _has_channels_last(shape: Shape, where: object, expected: Shape | None) -> bool:
    first, *middle, last = shape
    known = expected or (0,)
    if len(middle) == 1:
        clues = [
            (shape == expected, (last, first, *middle) == expected),
            (first <= 4, last <= 4),
            (middle == [last], middle == [first]),
            (2 * first <= last, 2 * last <= first),
            (first in (1, 3), last in (1, 3)),
        ]
    else:
        is_few = last < min(first, 5) if middle else 4 * last <= first or last == 1 < first
        is_usual = not is_few and (bool(middle) or first <= last)
        clues = [(first == known[0], last == known[0]), (is_usual, is_few)]
    for says_first, says_last in clues:
        if says_first != says_last:
            return says_last
    raise _open(where, shape, len(shape) - 1)


def _open(where: object, shape: Shape, dims: int) -> TorchcapsError:
    return TorchcapsError(
        f"{where}: {NOUNS[dims]}s of shape {shape} could have their channels first or last; "
        f"say which with channels_last. Otherwise, {_OTHER_DIMS}"
    )


def image_sides(size: int, where: object, expected: Shape | None) -> tuple[int, int]:
    """The height and width of an image whose values fill a row."""
    side, colour_side = math.isqrt(size), math.isqrt(size // 3)
    if expected and size in (math.prod(expected), math.prod(expected[1:])):
        height, width = expected[1:]
    elif side**2 == size:
        height = width = side
    elif 3 * colour_side**2 == size:
        height = width = colour_side
    else:
        raise TorchcapsError(
            f"{where}: rows of {size} pixels are not square images; give their height and width "
            "with image_size, or remove any column that is neither a pixel nor the label; "
            "if they are signals, give --dims 1 (dims=1)"
        )
    return height, width


def is_batch(shape: Shape, model: Shape) -> bool:
    """Whether an array's first axis counts inputs for a model that takes this shape."""
    channels, *size = model
    if len(shape) != len(model):
        is_flat = len(size) == len(shape) == 2 and shape[1] in (math.prod(size), math.prod(model))
        return len(shape) > len(model) or (is_flat and list(shape) != size)
    if len(size) != 2:
        return channels == 1 and shape[-1] > 1
    if (channels, *shape) == (1, 3, *size):  # as any other number of such planes is
        return True
    if channels in (shape[0], shape[-1]) or (shape[-1] <= 4 and list(shape[1:]) != size):
        return False
    # Three planes may be a colour picture; a colour model takes a grey or a transparent one too.
    return shape[0] not in ((3,) if channels == 1 else (1, 2, 4))
