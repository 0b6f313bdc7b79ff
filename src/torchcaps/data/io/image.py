"""Picture files, decoded upright and opaque."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import TiffImageFile

from torchcaps.data import limits
from torchcaps.data.io.formats import register_format
from torchcaps.data.listing import suffix
from torchcaps.data.request import Request
from torchcaps.data.sample import BYTE, WORD, Sample, Shape
from torchcaps.data.transforms.colour import opaque
from torchcaps.errors import TorchcapsError

FIRST_FRAME = "of several frames or pages, only the first is used (--dims 3 reads volumes)"

# Only raster formats: Pillow would hand PostScript to an outside program.
_FORMATS = "PNG JPEG BMP GIF TIFF WEBP PPM JPEG2000 AVIF HEIF ICO PCX QOI TGA"
_SUFFIXES = (
    ".png .apng .jpg .jpeg .jpe .jfif .mpo .bmp .gif .tif .tiff .webp .pbm .pgm .ppm .pnm .pfm "
    ".jp2 .j2k .avif .heic .heif .ico .pcx .qoi .tga"
)
_SIGNATURE = rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|.{8}WEBP"
_GREY_MODES = ("1", "L", "LA", "La")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    Image.init()
    formats = [name for name in _FORMATS.split() if name in Image.OPEN]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")  # of large pictures, and of odd tags
        try:
            # Given a path, Pillow maps the file, and garbles a TIFF that is tagged as turned.
            with path.open("rb") as file, Image.open(file, formats=formats) as image:
                limits.check_values(path, (image.height, image.width), 2)
                yield image
        except Image.DecompressionBombError as error:
            limit = f"the limit of {limits.MAX_VALUES[2]:,} pixels"
            raise TorchcapsError(f"{path}: the image is over {limit}") from error
        except UnidentifiedImageError as error:
            raise TorchcapsError(f"{path} {_why_unreadable(path)}") from error


def _why_unreadable(path: Path) -> str:
    with path.open("rb") as file:
        brand = file.read(11)[4:]
    if kind := {b"ftypavi": "an AVIF", b"ftyphei": "a HEIC"}.get(brand):
        return f"is {kind} picture, which this Pillow does not read: save it as JPEG or PNG"
    return "is not an image in a format that can be read, or its header is damaged"


def picture_size(path: Path) -> Shape:
    """The upright height and width."""
    with _opened(path) as image:
        # Pillow turns a TIFF as it opens it, and decodes a whole PNG to look for a late tag.
        tagged = image.format != "TIFF" and (image.format != "PNG" or "exif" in image.info)
        return image.size if tagged and _orientation(image) in (5, 6, 7, 8) else image.size[::-1]


@register_format(
    dims=2, suffixes=_SUFFIXES.split(), signature=_SIGNATURE, size=picture_size, fallback=True
)
def read_picture(path: Path, request: Request) -> Sample:
    """Whatever Pillow opens."""
    with _opened(path) as image:
        # The further frames of a camera's JPEG are previews.
        is_animated = image.format != "MPO" and getattr(image, "is_animated", False)
        if white := deep_white(image):
            planes = _deep_planes(image, path.read_bytes())
            # Any 16 bits are stored as such, so only fewer tell how many were used.
            scale = (0.0, float(white)) if white < WORD[1] else None
            sample = Sample(upright(opaque(planes, white), _orientation(image)), scale=scale)
        else:
            sample = from_pillow(image)
    return sample.with_caveat(FIRST_FRAME) if is_animated else sample


def _deep_planes(image: Any, data: bytes) -> np.ndarray:
    import imagecodecs  # slow to import

    if image.format != "PPM":
        decode = imagecodecs.png_decode if image.format == "PNG" else imagecodecs.jpeg2k_decode
        return _planes(decode(data))
    decoder, _, start, _ = image.tile[0]
    count = 3 * image.height * image.width
    if decoder == "ppm_plain":
        values = np.array(re.sub(rb"#.*", b"", data[start:]).split()[:count], np.uint16)
    else:
        values = np.frombuffer(data, ">u2", count, start).astype(np.uint16)
    return _planes(values.reshape(image.height, image.width, 3))


def has_only_bytes(path: Path) -> bool:
    """Whether a glance shows that a picture has no more than 8 bits."""
    if suffix(path) != ".png":
        return suffix(path) in (".jpg", ".jpeg", ".bmp", ".gif", ".webp")
    with suppress(OSError), path.open("rb") as file:
        header = file.read(25)
        return header.startswith(b"\x89PNG") and header[24:] != b"\x10"
    return False


def from_pillow(image: Image.Image) -> Sample:
    """A picture upright and opaque, in grey or RGB."""
    if isinstance(image, TiffImageFile) and image.tile:
        name, image.filename = image.filename, ""  # not to be mapped; see `_opened`
        try:
            image.load()
        finally:
            image.filename = name
    image.load()
    orientation = _orientation(image)
    if _is_high_bit_depth(image):
        return Sample(upright(_planes(image), orientation))
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if image.has_transparency_data:
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        planes = opaque(_planes(image))[: len(mode)]
    else:
        planes = _planes(image if image.mode == mode else image.convert(mode))
    return Sample(upright(planes, orientation), scale=BYTE)


def _planes(picture: Any) -> np.ndarray:
    return np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1)


def _is_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def deep_white(image: Image.Image) -> int | None:
    """The greatest value of a picture that Pillow has only opened, if it is about to drop bits."""
    if _is_high_bit_depth(image) or not (tiles := getattr(image, "tile", None)):
        return None
    if image.format == "JPEG2000":
        file = cast(ImageFile, image).fp
        assert file is not None
        file.seek(0)
        header = file.read(2**16).partition(b"\xff\x4f\xff\x51")[2]
        bits = int.from_bytes(header[38:39]) % 128 + 1  # of the first band
        return 2**bits - 1 if bits > 8 else None
    args = tiles[0][3]
    if image.format == "PPM":
        return args[-1] if isinstance(args, tuple) and args[-1] > 255 else None
    return 65535 if image.format in ("PNG", "TIFF") and ";16" in str(args) else None


def _orientation(image: Image.Image) -> int:
    """The orientation tag, whichever type it was written as and whatever the other tags hold."""
    with suppress(Exception):  # Pillow raises many kinds on a malformed block of tags
        tag = image.getexif().get(ExifTags.Base.Orientation, 1)
        return int(tag[0] if isinstance(tag, bytes | tuple) else tag)
    return 1


def upright(planes: np.ndarray, orientation: Any) -> np.ndarray:
    """[...,H,W], turned as an orientation tag says.

    `ImageOps.exif_transpose` writes all tags anew, and fails on one of a wrong type.
    """
    if orientation in (5, 6, 7, 8):
        planes = planes.swapaxes(-1, -2)
    if orientation in (2, 3, 6, 7):
        planes = planes[..., ::-1]
    return planes[..., ::-1, :] if orientation in (3, 4, 7, 8) else planes
