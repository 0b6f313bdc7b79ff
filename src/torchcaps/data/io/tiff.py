"""Pictures that Pillow has no mode for: deep colour, any number of bands, stacks of pages."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import ExifTags, Image

from torchcaps.data import limits
from torchcaps.data.remarks import FIRST_FRAME, TOP_BITS, decoding, remark
from torchcaps.errors import TorchcapsError

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_KIND = tifffile.PHOTOMETRIC
_ALPHAS = ((tifffile.EXTRASAMPLE.ASSOCALPHA,), (tifffile.EXTRASAMPLE.UNASSALPHA,))
_ALPHA_BAND = "a band that is marked as transparency is not used as a channel"


def both_bytes(path: Path, page: int = 0) -> np.ndarray | None:
    """A 16-bit colour PNG or TIFF as [C,H,W]; None if its layout is another.

    Pillow keeps only the high byte of each value. Told that the order of bytes is the opposite,
    it keeps the low one.
    """
    halves = []
    for is_low in (False, True):
        with path.open("rb") as file, Image.open(file, formats=("PNG", "TIFF")) as image:
            image.seek(page)
            args: Any = image.tile[0][3]
            layout, _, order = (args if isinstance(args, str) else args[0]).partition(";16")
            if not order or layout not in ("LA", "RGB", "RGBX", "RGBA"):
                return None
            if layout == "LA":  # its four bytes pass as RGBA
                image.tile = [image.tile[0]._replace(args="RGBA")]
                return np.asarray(image).view(">u2").astype(np.uint16).transpose(2, 0, 1)
            if is_low:
                mode = f"{layout};16{'L' if order == 'B' else 'B'}"
                args = mode if isinstance(args, str) else (mode, *args[1:])
                image.tile = [tile._replace(args=args) for tile in image.tile]
            halves.append(np.asarray(image).astype(np.uint16))
    return (halves[0] << 8 | halves[1]).transpose(2, 0, 1)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[tifffile.TiffFile, list[str]]]:
    """A TIFF, and the damage that tifffile would only log."""
    damage: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR and "TiffTag" not in record.getMessage():
            damage.append(record.getMessage())
        return False

    logger = logging.getLogger("tifffile")
    logger.addFilter(note)
    try:
        with decoding(path), tifffile.TiffFile(path) as tiff:
            yield tiff, damage
    finally:
        logger.removeFilter(note)


def _has_alpha(page: tifffile.TiffPage) -> bool:
    colours = {_KIND.MINISWHITE: 1, _KIND.MINISBLACK: 1, _KIND.PALETTE: 1, _KIND.RGB: 3}
    is_marked = tuple(page.extrasamples) in _ALPHAS or (
        page.samplesperpixel,
        page.extrasamples,
    ) == (4, ())
    return is_marked and page.samplesperpixel - 1 == colours.get(_KIND(page.photometric))


def _suits_pillow(page: tifffile.TiffPage) -> bool:
    if page.photometric not in (_KIND.MINISWHITE, _KIND.MINISBLACK, _KIND.RGB):
        return True
    colours = 3 if page.photometric == _KIND.RGB else 1
    return (
        page.dtype in (np.dtype(bool), np.dtype(np.uint8))
        and page.samplesperpixel - _has_alpha(page) == colours
        and page.compression in (1, 2, 3, 4, 5, 6, 7, 8, 32771, 32773, 32809, 32946)
    )


def _orientation(page: tifffile.TiffPage) -> Any:
    return page.tags.valueof(ExifTags.Base.Orientation)


def tiff_header(path: Path) -> tuple[int, int, bool] | None:
    """As `pictures.read_header`; None for a TIFF that is left to Pillow."""
    with _opened(path) as (tiff, _):
        page = tiff.pages.first
        if _suits_pillow(page):
            return None
        size = page.imagelength, page.imagewidth
        height, width = size[::-1] if _orientation(page) in (5, 6, 7, 8) else size
        return height, width, page.dtype != np.uint8


def read_tiff(path: Path) -> np.ndarray | None:
    """The first page, upright, as [C,H,W]; None for a TIFF that is left to Pillow."""
    with _opened(path) as (tiff, _):
        page = tiff.pages.first
        limits.check_pixels(path, (page.imagelength, page.imagewidth))
        if not _suits_pillow(page):
            limits.check_bytes(path, page.nbytes, streamed=False)
            if _has_further_pages(tiff):
                remark(FIRST_FRAME, path)
            return _bands(page, path)[:, 0]
        if np.max(page.bitspersample) > 8 and page.photometric != _KIND.PALETTE:
            remark(TOP_BITS, path)
        if _has_alpha(page):
            with suppress(ValueError), Image.open(path, formats=("TIFF",)) as image:
                if image.getchannel("A").getextrema()[0] != 255:
                    remark(_ALPHA_BAND, path)
        return None


def _has_further_pages(tiff: tifffile.TiffFile) -> bool:
    """Smaller copies of the first page, for previews, do not count."""
    return tiff.pages.first.imagedepth > 1 or any(
        not page.aspage().is_reduced for page in tiff.pages[1:3]
    )


def _bands(page: tifffile.TiffPage, path: Path) -> np.ndarray:
    """A page as [C,D,H,W], where D is nearly always 1."""
    try:
        planes = page.asarray(squeeze=False)  # [bands apart, D, H, W, bands together]
        bands = np.moveaxis(planes, -1, 1).reshape(-1, *planes.shape[1:4])
        bands = upright(bands, _orientation(page))
    except Exception as error:
        if "imagecodecs" not in str(error):
            raise
        bands = _through_pillow(page, path)[:, None]
    else:
        if page.photometric == _KIND.MINISWHITE:
            white = 2**page.bitspersample - 1 if bands.dtype.kind == "u" else bands.max()
            bands = ~bands if bands.dtype == bool else white - bands
    if _has_alpha(page):
        if np.ptp(bands[-1]):
            remark(_ALPHA_BAND, path)
        bands = bands[:-1]
    return bands


def _through_pillow(page: tifffile.TiffPage, path: Path) -> np.ndarray:
    """Pillow knows LZW and other compressions for which tifffile needs imagecodecs."""
    bands, index = None, page.index
    with suppress(Image.UnidentifiedImageError):
        if page.samplesperpixel == 1 or page.dtype == np.uint8:
            with path.open("rb") as file, Image.open(file, formats=("TIFF",)) as image:
                image.seek(index)
                bands = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).astype(page.dtype)
            if page.photometric == _KIND.MINISWHITE and page.dtype == np.uint16:
                bands = ~bands
        elif page.planarconfig == tifffile.PLANARCONFIG.CONTIG:
            bands = both_bytes(path, index)
    if bands is None or len(bands) != page.samplesperpixel:
        raise TorchcapsError(
            f"{path} is a TIFF of {page.samplesperpixel} bands of {page.bitspersample} bits in "
            f"{tifffile.COMPRESSION(page.compression).name} compression, which needs another "
            "package: pip install imagecodecs"
        )
    return bands


def upright(bands: np.ndarray, orientation: Any) -> np.ndarray:
    """[...,H,W], turned as an orientation tag says."""
    if orientation in (5, 6, 7, 8):
        bands = bands.swapaxes(-1, -2)
    if orientation in (2, 3, 6, 7):
        bands = bands[..., ::-1]
    return bands[..., ::-1, :] if orientation in (3, 4, 7, 8) else bands


def read_tiff_volume(path: Path) -> np.ndarray:
    """All pages as [C,D,H,W]. Channels are a page's bands, or the pages that the file calls so."""
    with _opened(path) as (tiff, damage):
        pages = [page.aspage() for page in tiff.pages]
        pages = [page for page in pages if not page.is_reduced] or pages
        if damage:
            raise TorchcapsError(f"{path} is damaged or cut short: {damage[0]}")
        first, series = pages[0], tiff.series[0]
        if len({(page.shape, page.dtype) for page in pages}) > 1:
            raise TorchcapsError(f"{path} is no volume: its pages differ in size or depth")
        limits.check_values(path, (len(pages), *first.shape), 3)
        # tifffile saves a stack of 3 or 4 slices as the bands of one p, as ImageJ does a huge one.
        is_one_block = len(pages) == 1 and series.ndim == 3 and series.axes[0] != "Y"
        if is_one_block and series.kind != "generic":
            limits.check_values(path, series.shape, 3)
            return series.asarray()[None]
        volume = np.concatenate([_bands(page, path) for page in pages], axis=1)
        stacked = series.shape[: len(series.shape) - len(first.shape)]
        if math.prod(stacked) != len(pages) or (len(stacked) < 2 and series.axes[0] != "C"):
            return volume
        axes = series.axes[: len(stacked)]
        axes = axes.replace("QQ", "CZ")  # an array, saved as it was
        if len(volume) > 1 or "C" not in axes or len(axes) > 2:
            raise TorchcapsError(
                f"{path} is no single volume: its axes {series.axes} have the sizes {series.shape}"
            )
        volume = np.moveaxis(volume.reshape(*stacked, *volume.shape[2:]), axes.index("C"), 0)
        return volume.reshape(len(volume), -1, *volume.shape[-2:])
