"""Python objects as samples, and a picture file as a Pillow image."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from torchcaps.data import axes, limits
from torchcaps.data.io.formats import checked_values, read_file
from torchcaps.data.io.image import deep_white, from_pillow
from torchcaps.data.request import Request
from torchcaps.data.sample import Caveats, Sample
from torchcaps.data.transforms.colour import as_shown
from torchcaps.data.transforms.intensity import ScaleImage
from torchcaps.messages import reading

_TOP_BITS = "of more than 8 bits a colour, only the highest 8 are used"
_FURTHER_BANDS = "a PIL image holds one band or three, so the others are dropped"


def as_sample(given: Any, name: str, request: Request) -> Sample:
    """A `Path`, a Pillow image, a tensor or an array as one input."""
    if isinstance(given, Image.Image) and request.dims == 2:
        file = getattr(given, "filename", None) if given.tell() == 0 else None
        is_unread = bool(getattr(given, "tile", None))
        has_band = is_unread and given.format == "TIFF" and given.mode in ("LA", "RGBA")
        if file and (has_band or deep_white(given)):
            return read_file(Path(os.fsdecode(file)), request)  # Pillow would drop bits or a band
        limits.check_values(name, (given.height, given.width), 2)
        with reading(name):
            sample = from_pillow(given)
        return Sample(axes.checked(sample.values, name, 2), name=name, scale=sample.scale)
    if isinstance(given, os.PathLike):
        return read_file(Path(given), request)
    array, dims = axes.as_array(given, name), request.dims
    limits.check_values(name, array.shape or (1,), dims)
    (values,) = axes.channels_first(array[None], name, dims, request.shape, request.channels_last)
    return Sample(checked_values(values, name, dims), name=name)


def read_image(path: str | os.PathLike[str]) -> Image.Image:
    """Decode a picture file, turned as its orientation tag says and without transparency.

    Returns:
        A picture in mode `L` or `RGB`; deep grey pictures keep their 16 or 32 bits. Pillow has no
        mode for deep colour or for further bands, so these are reduced to 8-bit RGB with a warning.
        Given the file's `Path` instead, a `Preprocessing` uses all of it.

    Raises:
        TorchcapsError: The file is missing, damaged, no picture, or over the limit on pixels.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     Image.new("CMYK", (4, 3)).save(f"{folder}/print.tif")
        ...     read_image(f"{folder}/print.tif").mode
        'RGB'
    """
    sample = read_file(Path(path), Request())
    if len(sample.values) != 3:
        sample = as_shown(sample)
    pixels = sample.values
    if len(pixels) not in (1, 3):
        sample = sample.with_caveat(_FURTHER_BANDS)
        pixels = pixels[: 1 if len(pixels) == 2 else 3]
    if len(pixels) == 3 and pixels.dtype != np.uint8:
        sample = sample.with_caveat(_TOP_BITS)
        low, high = sample.scale or ScaleImage.fit(axes.extremes(pixels, path)).pixel_range
        pixels = np.rint((pixels.astype(np.float32) - low) * (255 / (high - low)))
        pixels = pixels.clip(0, 255).astype(np.uint8)
    Caveats(sample).warn()
    if len(pixels) == 3:
        return Image.fromarray(pixels.transpose(1, 2, 0))
    is_held = pixels.dtype.type in (np.uint8, np.uint16, np.int16, np.int32)
    return Image.fromarray(pixels[0] if is_held else pixels[0].astype(np.float32))
