"""Picture files, decoded upright and opaque."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

import numpy as np
import PIL
from PIL import ExifTags, Image, UnidentifiedImageError, features
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import TiffImageFile

from torchcaps.data import bands, limits, medical
from torchcaps.data.remarks import FIRST_FRAME, TOP_BITS, decoding, remark
from torchcaps.data.remarks import gathering_remarks as gathering_remarks
from torchcaps.errors import TorchcapsError

# Only raster formats: Pillow would hand PostScript to an outside program.
_FORMATS = "PNG JPEG BMP GIF TIFF WEBP PPM JPEG2000 AVIF HEIF ICO PCX QOI TGA"
_SUFFIX_LIST = (
    ".png .apng .jpg .jpeg .jpe .jfif .mpo .bmp .gif .tif .tiff .webp .pbm .pgm .ppm .pnm .pfm "
    ".jp2 .j2k .avif .heic .heif .ico .pcx .qoi .tga"
)
_SUFFIXES = frozenset([*_SUFFIX_LIST.split(), *medical.DICOM_SUFFIXES])
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", *bands.TIFF_SIGNATURES)
_GREY_MODES = ("1", "L", "LA", "La")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def has_image_suffix(name: str) -> bool:
    """Whether a name ends like that of a picture file."""
    return name[name.rfind(".") :].strip().casefold() in _SUFFIXES


def is_image_file(path: Path) -> bool:
    """Whether a file is a picture, by its name or else by its first bytes."""
    if has_image_suffix(path.name):
        return True
    try:
        start = _start(path) if path.is_file() else b""
    except OSError:
        return False
    return start.startswith(_SIGNATURES) or start[8:12] == b"WEBP" or medical.is_dicom(path, start)


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(132)


def container(path: Path) -> str | None:
    """`"DICOM"` or `"TIFF"` for the formats that have a reader other than Pillow."""
    with decoding(path):
        start = _start(path)
    if start and medical.is_dicom(path, start):
        return "DICOM"
    return "TIFF" if start.startswith(bands.TIFF_SIGNATURES) else None


def is_deep(image: Image.Image) -> bool:
    """Whether a picture has more than 8 bits a pixel, and so no scale of its own."""
    return image.mode.startswith(("I", "F"))


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    Image.init()
    formats = [name for name in _FORMATS.split() if name in Image.OPEN]
    with decoding(path), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")  # of large pictures, and of odd tags
        try:
            # Given a path, Pillow maps the file, and garbles a TIFF that is tagged as turned.
            with path.open("rb") as file, Image.open(file, formats=formats) as image:
                limits.check_pixels(path, (image.height, image.width))
                yield image
        except Image.DecompressionBombError as error:
            limit = f"the limit of {limits.MAX_IMAGE_PIXELS:,} pixels"
            raise TorchcapsError(f"{path}: the image is over {limit}") from error
        except UnidentifiedImageError as error:
            raise TorchcapsError(f"{path} {_why_unreadable(path)}") from error


def _why_unreadable(path: Path) -> str:
    start = _start(path)
    if not start:
        return "is an empty file"
    if start[4:11] == b"ftypavi" and not ("avif" in features.modules and features.check("avif")):
        return (
            f"is an AVIF picture, which this Pillow ({PIL.__version__}) does not read: "
            "pip install 'pillow>=11.3', or save it as JPEG or PNG"
        )
    if path.suffix.casefold() in (".heic", ".heif") or start[4:11] == b"ftyphei":
        return "is a HEIC picture, which Pillow does not read: save it as JPEG or PNG"
    if path.name.casefold().endswith(medical.NIFTI_SUFFIXES):
        return "is a NIfTI volume, not a picture: volumes are read with --dims 3 (dims=3)"
    return "is not an image in a format that can be read, or its header is damaged"


def _orientation(image: Image.Image) -> int:
    """The orientation tag, whichever type it was written as and whatever the other tags hold."""
    with suppress(Exception):  # Pillow raises many kinds on a malformed block of tags
        tag = image.getexif().get(ExifTags.Base.Orientation, 1)
        return int(tag[0] if isinstance(tag, bytes | tuple) else tag)
    return 1


def _has_deep_colour(image: Image.Image) -> bool:
    """Whether Pillow is about to drop bits of a picture that it has only opened."""
    if is_deep(image) or not (tiles := getattr(image, "tile", None)):
        return False
    if image.format == "JPEG2000":
        file = cast(ImageFile, image).fp
        assert file is not None
        file.seek(0)
        header = file.read(2**16).partition(b"\xff\x4f\xff\x51")[2]
        return header[38:39] > b"\x07"  # the first band's bits, less one
    args = tiles[0][3]
    if image.format == "PPM":
        return isinstance(args, tuple) and args[-1] > 255
    return image.format in ("PNG", "TIFF") and ";16" in str(args)


def is_beyond_pillow(image: Image.Image) -> bool:
    """Whether a picture that a caller has only opened is better decoded from its file."""
    is_unread = bool(getattr(image, "filename", None)) and image.tell() == 0
    return is_unread and image.format in ("PNG", "TIFF") and _has_deep_colour(image)


def read_header(path: Path) -> tuple[int, int, bool]:
    """The upright height and width of a picture, and whether it is deep, mostly undecoded."""
    kind = container(path)
    if kind == "DICOM":
        return medical.dicom_header(path)
    if kind == "TIFF" and (header := bands.tiff_header(path)):
        return header
    with _opened(path) as image:
        is_wide = is_deep(image) or (image.format == "PNG" and _has_deep_colour(image))
        # Pillow turns a TIFF as it opens it, and decodes a whole PNG to look for a late tag.
        tagged = image.format != "TIFF" and (image.format != "PNG" or "exif" in image.info)
        turned = tagged and _orientation(image) in (5, 6, 7, 8)
        height, width = image.size if turned else image.size[::-1]
        return height, width, is_wide


def decode(path: Path) -> np.ndarray:
    """A picture file as [C,H,W], upright and opaque, with all its bits and bands."""
    kind = container(path)
    if kind == "DICOM":
        return medical.read_dicom(path)
    if kind == "TIFF" and (pixels := bands.read_tiff(path)) is not None:
        return pixels
    with _opened(path) as image:
        has_deep_colour = image.format != "TIFF" and _has_deep_colour(image)
        # The further frames of a camera's JPEG are previews.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            remark(FIRST_FRAME, path)
        if has_deep_colour:
            if image.format == "PNG" and (pixels := bands.both_bytes(path)) is not None:
                return bands.upright(_flatten_deep(pixels), _orientation(image))
            remark(TOP_BITS, path)
        return as_planes(plain(image))


def as_planes(picture: Image.Image) -> np.ndarray:
    """A picture's values as [C,H,W]."""
    array = np.asarray(picture)
    return array[None] if array.ndim == 2 else array.transpose(2, 0, 1)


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
    pixels = decode(Path(path))
    if len(pixels) not in (1, 3):
        remark("a PIL image holds one band or three, so the others are dropped", path)
        pixels = pixels[: 1 if len(pixels) == 2 else 3]
    if len(pixels) == 1:
        is_held = pixels.dtype.type in (np.uint8, np.uint16, np.int16, np.int32)
        return Image.fromarray(pixels[0] if is_held else pixels[0].astype(np.float32))
    if pixels.dtype != np.uint8:
        from torchcaps.data.pixels import extremes, range_for_training

        remark(TOP_BITS, path)
        low, high = range_for_training(extremes(pixels, path))
        pixels = np.rint((pixels.astype(np.float32) - low) * (255 / (high - low))).clip(0, 255)
    return Image.fromarray(pixels.astype(np.uint8, copy=False).transpose(1, 2, 0))


def plain(image: Image.Image) -> Image.Image:
    """An upright, opaque picture, in grey or RGB."""
    if isinstance(image, TiffImageFile) and image.tile:
        name, image.filename = image.filename, ""  # not to be mapped; see `_opened`
        try:
            image.load()
        finally:
            image.filename = name
    image.load()
    # Not `ImageOps.exif_transpose`, which writes all tags anew and fails on one of a wrong type.
    if (turn := _TURNS.get(_orientation(image))) is not None:
        image = image.transpose(turn)
    if is_deep(image):
        return image
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if image.has_transparency_data:
        if image.mode == "La":
            image = image.convert("LA")
        image = _flatten(image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _flatten_deep(pixels: np.ndarray) -> np.ndarray:
    """`_flatten` for 16 bits."""
    if len(pixels) == 3:
        return pixels
    colours, alpha = pixels[:-1], pixels[-1] / 65535
    backdrop = 0 if (colours.mean(axis=0) * alpha).sum() > 32767 * alpha.sum() else 65535
    return np.rint(colours * alpha + backdrop * (1 - alpha)).astype(np.uint16)


def _flatten(image: Image.Image) -> Image.Image:
    """Put a light drawing on black and a dark one on white, so that neither vanishes."""
    grey, alpha = np.asarray(image.convert("L")), np.asarray(image.getchannel("A"))
    is_light = (grey.astype(np.uint16) * alpha).sum() > 127 * int(alpha.sum())
    backdrop = Image.new("RGBA", image.size, "black" if is_light else "white")
    return Image.alpha_composite(backdrop, image).convert("RGB")
