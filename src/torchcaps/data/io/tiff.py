"""TIFF files: deep colour, any number of bands, and stacks of pages."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import ExifTags

from torchcaps.data import limits
from torchcaps.data.io.formats import register_format
from torchcaps.data.io.image import FIRST_FRAME, read_picture, upright
from torchcaps.data.request import Request
from torchcaps.data.sample import BYTE, Sample, Shape
from torchcaps.errors import TorchcapsError

_SIGNATURE = rb"(?!.{128}DICM)(II[*+]\0|MM\0[*+])"  # a DICOM file may begin like a TIFF
_KIND = tifffile.PHOTOMETRIC
_ALPHAS = ((tifffile.EXTRASAMPLE.ASSOCALPHA,), (tifffile.EXTRASAMPLE.UNASSALPHA,))
_MILLIMETRES = {"cm": 10.0, "mm": 1.0, "um": 1e-3, "micron": 1e-3, "\\u00B5m": 1e-3, "nm": 1e-6}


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
        with tifffile.TiffFile(path) as tiff:
            yield tiff, damage
    finally:
        logger.removeFilter(note)


def _has_alpha(page: tifffile.TiffPage) -> bool:
    colours = {_KIND.MINISWHITE: 1, _KIND.MINISBLACK: 1, _KIND.PALETTE: 1, _KIND.RGB: 3}
    bands, extra = page.samplesperpixel, tuple(page.extrasamples)
    is_marked = extra in _ALPHAS or (bands == 4 and not extra)
    return is_marked and bands - 1 == colours.get(_KIND(page.photometric))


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


def _size(path: Path) -> Shape:
    with _opened(path) as (tiff, _):
        page = tiff.pages.first
        size = page.imagelength, page.imagewidth
        return size[::-1] if _orientation(page) in (5, 6, 7, 8) else size


@register_format(dims=2, signature=_SIGNATURE, size=_size)
def read_tiff(path: Path, request: Request) -> Sample:
    """The first page with all its bands, or the first pages if the file calls them channels."""
    with _opened(path) as (tiff, _):
        page, pages = tiff.pages.first, _channel_pages(tiff)
        limits.check_values(path, (page.imagelength, page.imagewidth), 2)
        limits.check_bytes(path, page.nbytes * len(pages), streamed=False)
        has_band = _has_alpha(page) and page.photometric != _KIND.PALETTE
        if len(pages) == 1 and _suits_pillow(page):
            sample = read_picture(path, request)
            if has_band:  # GDAL and tifffile tag any fourth band so, such as the infrared
                sample = replace(sample, values=_bands(page)[:, 0], shown=sample.values)
        else:
            bands = np.concatenate([_bands(each)[:, 0] for each in pages])
            shown = bands[:1] if len(pages) > 1 else bands[:-1] if has_band else None
            sample = Sample(bands, shown=shown, scale=BYTE if bands.dtype == np.uint8 else None)
            if _has_further_pages(tiff, len(pages)):
                sample = sample.with_caveat(FIRST_FRAME)
        return replace(sample, spacing=_spacing(tiff, 2))


def _channel_pages(tiff: tifffile.TiffFile) -> list[tifffile.TiffPage]:
    first = tiff.pages.first
    is_described = tiff.is_imagej or tiff.is_ome or tiff.is_shaped
    if not is_described or first.samplesperpixel > 1 or "C" not in tiff.series[0].axes[:-2]:
        return [first]
    stacked, axis = tiff.series[0].shape[:-2], tiff.series[0].axes.index("C")
    step = math.prod(stacked[axis + 1 :])
    return [page.aspage() for page in tiff.pages[: step * stacked[axis] : step]]


def _has_further_pages(tiff: tifffile.TiffFile, used: int) -> bool:
    """Smaller copies of the first page, for previews, do not count."""
    return tiff.pages.first.imagedepth > 1 or any(
        not page.aspage().is_reduced for page in tiff.pages[used : used + 2]
    )


def _bands(page: tifffile.TiffPage) -> np.ndarray:
    """A page as [C,D,H,W], where D is nearly always 1."""
    planes = page.asarray(squeeze=False)  # [bands apart, D, H, W, bands together]
    bands = np.moveaxis(planes, -1, 1).reshape(-1, *planes.shape[1:4])
    if page.photometric == _KIND.MINISWHITE:
        white = 2**page.bitspersample - 1 if bands.dtype.kind == "u" else bands.max()
        bands = ~bands if bands.dtype == bool else white - bands
    return upright(bands, _orientation(page))


def _spacing(tiff: tifffile.TiffFile, dims: int) -> tuple[float, ...] | None:
    """As ImageJ calibrates it. Any other TIFF's resolution is meant for printing."""
    stated, (across, down) = tiff.imagej_metadata or {}, tiff.pages.first.resolution
    unit = _MILLIMETRES.get(stated.get("unit", ""))
    if not (unit and across and down):
        return None
    return (unit * stated.get("spacing", 1), unit / down, unit / across)[-dims:]


@register_format(dims=3, suffixes=[".tif", ".tiff"], signature=_SIGNATURE)
def read_tiff_stack(path: Path, request: Request) -> Sample:
    """All pages. Channels are a page's bands, or the pages that the file calls so."""
    with _opened(path) as (tiff, damage):
        pages = [page.aspage() for page in tiff.pages]
        pages = [page for page in pages if not page.is_reduced] or pages
        if damage:
            raise TorchcapsError(f"{path} is damaged or cut short: {damage[0]}")
        return replace(_stacked(pages, tiff.series[0], path), spacing=_spacing(tiff, 3))


def _stacked(pages: list[tifffile.TiffPage], series: tifffile.TiffPageSeries, path: Path) -> Sample:
    first = pages[0]
    if len({(page.shape, page.dtype) for page in pages}) > 1:
        raise TorchcapsError(f"{path} is no volume: its pages differ in size or depth")
    limits.check_values(path, (len(pages), *first.shape), 3)
    # tifffile saves a stack of 3 or 4 slices as the bands of one page, as ImageJ does a huge one.
    is_one_block = len(pages) == 1 and series.ndim == 3 and series.axes[0] != "Y"
    if is_one_block and series.kind != "generic":
        limits.check_values(path, series.shape, 3)
        return Sample(series.asarray()[None])
    volume = np.concatenate([_bands(page) for page in pages], axis=1)
    sample = Sample(volume, shown=volume[:-1] if _has_alpha(first) else None)
    stacked = series.shape[: len(series.shape) - len(first.shape)]
    if math.prod(stacked) != len(pages) or (len(stacked) < 2 and series.axes[0] != "C"):
        return sample
    axes = series.axes[: len(stacked)].replace("QQ", "CZ")  # an array, saved as it was
    if len(volume) > 1 or "C" not in axes or len(axes) > 2:
        raise TorchcapsError(
            f"{path} is no single volume: its axes {series.axes} have the sizes {series.shape}"
        )
    volume = np.moveaxis(volume.reshape(*stacked, *volume.shape[2:]), axes.index("C"), 0)
    return replace(sample, values=volume.reshape(len(volume), -1, *volume.shape[-2:]))
