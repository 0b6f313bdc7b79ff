"""Bringing an image to a model's channels, height and width."""

import numpy as np
from PIL import Image

from torchcaps.data.content import border, framed_ink
from torchcaps.data.pictures import plain
from torchcaps.data.pixels import Shape, as_unit, picture_pixels
from torchcaps.errors import TorchcapsError

FITS = ("stretch", "crop", "pad", "content")


def fit_image(
    pixels: np.ndarray, shape: Shape, fit: str, where: object, background: str | None = None
) -> np.ndarray:
    """Convert [c,h,w] bytes, or floats in 0..1, to `shape`, keeping their type.

    `content` gives bytes: light ink on black, unless the `background` is light.
    """
    channels, height, width = shape
    if len(pixels) in (2, 4) and channels in (1, 3):
        pixels = _without_alpha(pixels)
    if fit == "content":
        ink = np.rint(255 * framed_ink(as_unit(pixels), height, width)).astype(np.uint8)
        return np.broadcast_to(255 - ink if background == "light" else ink, shape)
    if (len(pixels), channels) == (3, 1):
        pixels = _luma(pixels)
    if len(pixels) != channels and (len(pixels), channels) != (1, 3):
        raise TorchcapsError(f"{where} has {len(pixels)} channels, but {channels} are needed")
    if pixels.shape[1:] != (height, width):
        pixels = np.stack([_resize(plane, height, width, fit) for plane in pixels])
    return np.broadcast_to(pixels, shape)


def resampled(values: np.ndarray, axis: int, size: int, margin: float = 0) -> np.ndarray:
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


def _without_alpha(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype != np.uint8:
        pixels = np.rint(pixels * 255).astype(np.uint8)
    return picture_pixels(plain(Image.fromarray(pixels.transpose(1, 2, 0))))[0]


def _luma(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return np.asarray(Image.fromarray(pixels.transpose(1, 2, 0)).convert("L"))[None]
    red, green, blue = pixels
    return (0.299 * red + 0.587 * green + 0.114 * blue).clip(0, 1)[None]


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
