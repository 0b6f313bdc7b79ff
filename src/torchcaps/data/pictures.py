"""Picture files, decoded upright and opaque."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from torchcaps.data import limits
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list, warn

# Only raster formats: Pillow would hand PostScript to an outside program.
_FORMATS = "PNG JPEG BMP GIF TIFF WEBP PPM JPEG2000 AVIF HEIF ICO PCX QOI TGA"
_SUFFIX_LIST = (
    ".png .apng .jpg .jpeg .jpe .jfif .mpo .bmp .gif .tif .tiff .webp .pbm .pgm .ppm .pnm .pfm "
    ".jp2 .j2k .avif .heic .heif .ico .pcx .qoi .tga"
)
_SUFFIXES = frozenset(_SUFFIX_LIST.split())
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")
_GREY_MODES = ("1", "L", "LA", "La")
_remarks: ContextVar[dict[str, dict[str, None]] | None] = ContextVar("remarks", default=None)


@contextmanager
def gathering_remarks() -> Iterator[None]:
    """Turn the remarks on all files read inside into one warning for each kind, at the end.

    Where these are nested, the outermost one speaks.
    """
    if _remarks.get() is not None:
        yield
        return
    gathered: dict[str, dict[str, None]] = {}
    token = _remarks.set(gathered)
    try:
        yield
    finally:
        _remarks.reset(token)
    for what, places in gathered.items():
        warn(f"{what}: {format_list(list(places), 3)}")


def remark(what: str, where: object) -> None:
    """Say what was discarded or assumed in reading one file."""
    with gathering_remarks():
        gathered = _remarks.get()
        assert gathered is not None
        gathered.setdefault(what, {})[str(where)] = None


def has_image_suffix(name: str) -> bool:
    """Whether a name ends like that of a picture file."""
    return name[name.rfind(".") :].strip().casefold() in _SUFFIXES


def is_image_file(path: Path) -> bool:
    """Whether a file is a picture, by its name or else by its first bytes."""
    if has_image_suffix(path.name):
        return True
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            start = file.read(12)
    except OSError:
        return False
    return start.startswith(_SIGNATURES) or start[8:] == b"WEBP"


def is_deep(image: Image.Image) -> bool:
    """Whether a picture has more than 8 bits a pixel, and so no scale of its own."""
    return image.mode.startswith(("I", "F"))


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Image.Image]:
    Image.init()
    formats = [name for name in _FORMATS.split() if name in Image.OPEN]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            # Given a path, Pillow maps the file, and garbles a TIFF that is tagged as turned.
            with Path(path).open("rb") as file, Image.open(file, formats=formats) as image:
                limits.check_pixels(path, (image.height, image.width))
                yield image
    except (TorchcapsError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        limit = f"{limits.MAX_IMAGE_PIXELS:,}"
        raise TorchcapsError(f"{path}: the image is over the limit of {limit} pixels") from error
    except UnidentifiedImageError as error:
        raise TorchcapsError(f"{path} {_why_unreadable(Path(path))}") from error
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        if isinstance(error, OSError) and error.strerror:
            raise TorchcapsError(f"{path} cannot be read: {error.strerror}") from error
        raise TorchcapsError(f"{path} is damaged or cut short: {error}") from error


def _why_unreadable(path: Path) -> str:
    if path.stat().st_size == 0:
        return "is an empty file"
    if path.suffix.casefold() in (".heic", ".heif"):
        return "is a HEIC picture, which Pillow does not read: save it as JPEG or PNG"
    return "is not an image in a format that can be read, or its header is damaged"


def read_header(path: Path) -> tuple[int, int, bool]:
    """The upright height and width of a picture, and whether it is deep, mostly undecoded."""
    with _opened(path) as image:
        # Pillow turns a TIFF as it opens it, and decodes a whole PNG to look for a late tag.
        tagged = image.format != "TIFF" and (image.format != "PNG" or "exif" in image.info)
        turned = tagged and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        height, width = image.size if turned else image.size[::-1]
        return height, width, is_deep(image)


def read_image(path: str | os.PathLike[str]) -> Image.Image:
    """Decode a picture file, turned as its orientation tag says and without transparency.

    Returns:
        A picture in mode `L` or `RGB`; deep grey pictures keep their 16 or 32 bits.

    Raises:
        TorchcapsError: The file is missing, damaged, no picture, or over the limit on pixels.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     Image.new("CMYK", (4, 3)).save(f"{folder}/print.tif")
        ...     read_image(f"{folder}/print.tif").mode
        'RGB'
    """
    with _opened(path) as image:
        # The further frames of a camera's JPEG are previews.
        animated = image.format != "MPO" and getattr(image, "is_animated", False)
        image.load()
        picture = plain(image)
    if animated:
        remark("of several frames or pages, only the first is used", path)
    return picture


def plain(image: Image.Image) -> Image.Image:
    """An upright, opaque copy of a picture, in grey or RGB."""
    if isinstance(image, TiffImageFile) and image.tile:
        name, image.filename = image.filename, ""  # not to be mapped; see `_opened`
        try:
            image.load()
        finally:
            image.filename = name
    image = ImageOps.exif_transpose(image)
    if is_deep(image):
        return image
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if image.has_transparency_data:
        if image.mode == "La":
            image = image.convert("LA")
        image = _flatten(image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _flatten(image: Image.Image) -> Image.Image:
    """Put a light drawing on black and a dark one on white, so that neither vanishes."""
    grey, alpha = np.asarray(image.convert("L")), np.asarray(image.getchannel("A"))
    is_light = (grey.astype(np.uint16) * alpha).sum() > 127 * int(alpha.sum())
    backdrop = Image.new("RGBA", image.size, "black" if is_light else "white")
    return Image.alpha_composite(backdrop, image).convert("RGB")
