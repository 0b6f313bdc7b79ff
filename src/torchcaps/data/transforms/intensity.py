"""Arrays of pixels: which axis holds the channels, and which values are black and white."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from torchcaps.data import limits
from torchcaps.data.pictures import as_planes, decode, is_beyond_pillow, is_deep, plain
from torchcaps.data.remarks import decoding
from torchcaps.errors import TorchcapsError

Shape = tuple[int, ...]  # channels, then one, two or three axes
Range = tuple[float, float]

UNIT: Range = (0.0, 1.0)
BYTE: Range = (0.0, 255.0)
WORD: Range = (0.0, 65535.0)
_OVERSHOOT = 0.1  # cubic resampling leaves floats a little outside their range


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
    """Refuse pixels that are not real numbers."""
    if dtype.kind not in "buif":
        raise TorchcapsError(f"{where}: pixels must be numbers, but their type is {dtype}")


def channels_first(
    batch: np.ndarray, where: object, expected: Shape | None = None, last: bool | None = None
) -> np.ndarray:
    """View [N,P], [N,H,W], [N,C,H,W] or [N,H,W,C] as [N,C,H,W]."""
    shape = batch.shape[1:]
    if len(shape) == 1:
        return _unflatten(batch, where, expected, last)
    if len(shape) == 2:
        return batch[:, None]
    if len(shape) != 3:
        raise TorchcapsError(
            f"{where}: an image needs 2 or 3 dimensions, but has shape {shape}; "
            "volumes are read with --dims 3 (dims=3)"
        )
    if last is None:
        last = _has_channels_last(shape, where, expected)
    return batch.transpose(0, 3, 1, 2) if last else batch


def _has_channels_last(shape: tuple[int, ...], where: object, expected: Shape | None) -> bool:
    first, middle, last = shape
    clues = [
        (shape == expected, (last, first, middle) == expected),
        (first <= 4, last <= 4),
        (middle == last, first == middle),
        (2 * first <= last, 2 * last <= first),
        (first in (1, 3), last in (1, 3)),
    ]
    for says_first, says_last in clues:
        if says_first != says_last:
            return says_last
    raise TorchcapsError(
        f"{where}: images of shape {shape} could have their channels first or last; "
        "say which with channels_last, or if they are volumes, give --dims 3 (dims=3)"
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


def _unflatten(
    batch: np.ndarray, where: object, expected: Shape | None, last: bool | None
) -> np.ndarray:
    count, size = batch.shape
    height, width = image_sides(size, where, expected)
    channels = size // (height * width)
    if channels > 1 and last is None:
        raise TorchcapsError(
            f"{where}: rows of {size} values could hold {channels} channels of {height}×{width} "
            "one after another, or pixel by pixel; say which with channels_last, "
            "or if they are signals, give --dims 1 (dims=1)"
        )
    if last:
        return batch.reshape(count, height, width, channels).transpose(0, 3, 1, 2)
    return batch.reshape(count, channels, height, width)


def image_pixels(
    image: Any, where: object, expected: Shape | None = None, last: bool | None = None
) -> tuple[np.ndarray, bool]:
    """One image as [C,H,W], and whether it is an 8-bit picture, whose scale is beyond doubt."""
    if isinstance(image, Image.Image) and is_beyond_pillow(image):
        image = Path(os.fsdecode(image.filename))  # type: ignore[attr-defined]
    if isinstance(image, os.PathLike):
        pixels = decode(Path(image))
        return pixels, pixels.dtype == np.uint8
    if isinstance(image, Image.Image):
        limits.check_pixels(where, (image.height, image.width))
        with decoding(where):
            return picture_pixels(plain(image))
    array = as_array(image, where)
    check_numeric(array.dtype, where)
    limits.check_pixels(where, array.shape or (1,))
    return channels_first(array[None], where, expected, last)[0], False


def picture_pixels(picture: Image.Image) -> tuple[np.ndarray, bool]:
    """`image_pixels` for a picture that is already upright and opaque."""
    return as_planes(picture), not is_deep(picture)


def extremes(pixels: np.ndarray, where: object) -> Range:
    """The least and the greatest value, which must be finite."""
    low, high = float(pixels.min()), float(pixels.max())
    if not math.isfinite(high - low):
        raise TorchcapsError(f"{where} has a pixel that is NaN or infinite")
    return low, high


def _within(seen: Range, scale: Range) -> bool:
    slack = _OVERSHOOT * (scale[1] - scale[0])
    return scale[0] - slack <= seen[0] and seen[1] <= scale[1] + slack


def range_for_training(seen: Range) -> Range:
    """The scale of training pixels: the usual one that holds them, else their own extremes."""
    for scale in (UNIT, (-1.0, 1.0)):
        if _within(seen, scale):
            return scale
    low, high = seen
    if low < -_OVERSHOOT * high or low == high < 0:
        return (low, high) if low < high else (low, 0.0)
    scales = (BYTE, (0.0, 1023.0), (0.0, 4095.0), WORD)
    return next((scale for scale in scales if _within(seen, scale)), (0.0, high))


def range_for(seen: Range, dtype: np.dtype, trained: Range, where: object, *, alone: bool) -> Range:
    """The scale of some pixels, given that of the training pixels.

    The usual scales stand in for each other. An unusual one, such as −1..1, is applied as it is.
    `alone` marks a single image, which may be nearly black where a whole set would not be.
    """
    if dtype.kind == "b":
        return UNIT
    if trained in (UNIT, BYTE, WORD):
        if _within(seen, UNIT) and not (alone and dtype.kind in "ui"):
            return UNIT
        if trained == WORD and (dtype == np.uint8 or (not alone and _within(seen, BYTE))):
            return BYTE
        for scale in (trained, BYTE, WORD) if dtype.kind in "ui" else (trained, BYTE):
            if _within(seen, scale) and (seen[0] >= 0 or _within(seen, (0.0, seen[1]))):
                return scale
    else:
        span = trained[1] - trained[0]
        if dtype == np.uint8 and (span > 255 or seen[1] > trained[1] + span):
            return BYTE
        # Extremes measured on training images are often exceeded by others, but not by this much.
        if _within(seen, (trained[0] - span, trained[1] + span)):
            return trained
    raise TorchcapsError(
        f"{where} has pixels from {seen[0]:g} to {seen[1]:g}, "
        f"but training pixels run from {trained[0]:g} to {trained[1]:g}"
    )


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
