"""A table with a label and an image's pixels in each row, as on Kaggle."""

import itertools
import math
import operator
import re
import statistics
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from torchcaps.data.listing import natural_key
from torchcaps.data.parts import ArraySplit, RawSplit, ReadOptions
from torchcaps.data.pixels import image_sides
from torchcaps.data.readers.table.cells import read_groups, read_labels
from torchcaps.data.readers.table.sheet import (
    Sheet,
    as_number,
    is_index_heading,
    is_mostly_numbers,
    is_numeric,
    simplified,
)
from torchcaps.data.spool import Spool
from torchcaps.errors import TorchcapsError
from torchcaps.progress import ProgressBar

_BATCH_CELLS = 2**17
_MIN_PACKED = 16  # a shorter list of numbers may well be labels


def _other_columns(sheet: Sheet, taken: Sequence[int | None]) -> tuple[list[int], list[int]]:
    """The columns of pixels, in the order of their numbers, and those that might be labels."""
    columns = [column for column in range(sheet.width) if column not in taken]
    if not sheet.headings:
        return [column for column in columns if sheet.values(column)], []
    columns = [column for column in columns if not is_index_heading(sheet.headings[column])]
    forms = {c: re.sub("[0-9]+", "#", sheet.headings[c].casefold()) for c in columns}
    uses = Counter(forms.values())
    pixels = [column for column in columns if uses[forms[column]] > 1]
    if 2 * len(pixels) < len(columns):
        return columns, []
    if len({forms[column] for column in pixels}) == 1 and forms[pixels[0]].count("#") == 1:
        pixels.sort(key=lambda column: natural_key(sheet.headings[column]))
    return pixels, [column for column in columns if uses[forms[column]] == 1]


def _likelier_end(sheet: Sheet, first: int, last: int) -> list[int]:
    """Of the first and the last column, the one that alone looks like labels; else both."""

    def likeness(column: int) -> int:
        cells = sheet.values(column)
        if not all(map(is_numeric, cells)):
            return 3
        values = sorted(set(map(as_number, cells)))
        return 0 if len(values) < 2 else 1 + bool((np.diff(values) == 1).all())

    if likeness(first) == likeness(last):
        return [first, last]
    return [max(first, last, key=likeness)]


def unpack(cell: str) -> list[str]:
    return re.sub(r"[\[\],;]", " ", cell).split()


def packed_column(sheet: Sheet) -> int | None:
    """The column that holds a whole image in each cell, as in FER-2013."""
    for column in range(sheet.width):
        images = [unpack(cell) for cell in sheet.values(column)[:5]]
        size = statistics.mode(map(len, images)) if images else 0
        alike = sum(len(image) == size and is_mostly_numbers(image) for image in images)
        if size >= _MIN_PACKED and 2 * alike > len(images):
            return column
    return None


class PixelRows:
    """Which columns of a table hold the pixels and the labels; `packed` holds all the pixels."""

    def __init__(self, sheet: Sheet, packed: int | None, options: ReadOptions) -> None:
        found = sheet.label_columns()
        if not found and packed is not None:
            others = [c for c in range(sheet.width) if c not in (packed, *sheet.reserved)]
            found = [
                c for c in others if not (sheet.headings and is_index_heading(sheet.headings[c]))
            ]
        elif not found:
            pixels, found = _other_columns(sheet, sheet.reserved)
            if not found and math.isqrt(len(pixels)) ** 2 != len(pixels):
                found = _likelier_end(sheet, min(pixels), max(pixels))
                if len(found) > 1 and options.dims == 2:  # there may be no image either way
                    image_sides(len(pixels) - 1, sheet.path, options.shape)
        if len(found) > 1:
            raise sheet.unclear_labels(found)
        self._sheet, self._packed, self.label_columns = sheet, packed, found
        if packed is None:
            self._pixels = _other_columns(sheet, [*found, *sheet.reserved])[0]
        else:
            size = statistics.mode(len(unpack(cell)) for cell in sheet.values(packed)[:5])
            self._pixels = [packed for _ in range(size)]

    def describe(self) -> None:
        """Add the columns to the summary."""
        images = f"{len(self._pixels):,} pixels a row"
        if self._packed is not None:
            images += f" from {self._sheet.column_name(self._packed)!r}"
        self._sheet.describe(images, self._pixels, self.label_columns)

    def read(self, split: str, options: ReadOptions) -> RawSplit:
        """The images of one split."""
        sheet, pixels, (label,) = self._sheet, self._pixels, self.label_columns
        if len(pixels) < 2 and sheet.dims != 1:
            raise TorchcapsError(f"{sheet.path} has no columns of pixels")
        if options.dims == 2:
            image_sides(len(pixels), sheet.path, options.shape)
        spool = Spool()
        numbers: list[int] = []
        answers: list[tuple[str]] = []
        groups: list[str] = []
        with ProgressBar(f"Reading {sheet.path}", 0) as bar:
            for batch in self.batches(split):
                numbers += batch
                answers += [(sys.intern(cells[label]),) for cells in batch.values()]
                if sheet.group_column is not None:
                    groups += [cells[sheet.group_column] for cells in batch.values()]
                spool.append(self.values(batch))
                bar.advance(len(batch))

        def where(index: int) -> str:
            return sheet.where(numbers[index])

        found = read_labels(answers, simplified(sheet.column_name(label)), options, where)
        return ArraySplit(
            sheet.title(split),
            found,
            lambda index: f"row {numbers[index]}",
            [sheet.path],
            lambda: self._restored(iter(spool)),
            replace(options, channels_last=False) if sheet.dims == 1 else options,
            groups=read_groups(groups, where) if groups else None,
        )

    def batches(self, split: str | None) -> Iterator[dict[int, list[str]]]:
        """The cells of some rows at a time, by the rows' numbers."""
        rows, width = self._sheet.rows(split), max(len(self._pixels), 64)
        while batch := dict(itertools.islice(rows, math.ceil(_BATCH_CELLS / width))):
            yield batch

    def values(self, batch: dict[int, list[str]]) -> np.ndarray:
        """These rows' pixels, as bytes if that loses nothing."""
        return _numbers(self._pixel_cells(batch), self._sheet, self._pixels)

    def _restored(self, chunks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        return (chunk.astype(np.float32) for chunk in chunks)

    def _pixel_cells(self, batch: dict[int, list[str]]) -> dict[int, Sequence[str]]:
        if self._packed is None:
            return dict(
                zip(batch, map(operator.itemgetter(*self._pixels), batch.values()), strict=True)
            )
        images = {row: unpack(cells[self._packed]) for row, cells in batch.items()}
        for row, image in images.items():
            if len(image) != len(self._pixels):
                raise TorchcapsError(
                    f"{self._sheet.where(row)} has {len(image):,} pixels, "
                    f"but the others have {len(self._pixels):,}"
                )
        return {**images}


def _numbers(batch: dict[int, Sequence[str]], sheet: Sheet, columns: Sequence[int]) -> np.ndarray:
    lines = ["\t".join(cells).replace(",", ".") for cells in batch.values()]
    try:
        values = np.loadtxt(lines, np.float32, comments=None, delimiter="\t", ndmin=2)
        if values.shape != (len(batch), len(columns)) or not np.isfinite(values).all():
            raise ValueError
    except ValueError:  # cell by cell, to name the one at fault
        slowly = [list(map(partial(_number, sheet, row), columns, batch[row])) for row in batch]
        values = np.array(slowly, np.float32)
    as_bytes = values.clip(0, 255).astype(np.uint8)
    return as_bytes if (as_bytes == values).all() else values


def _number(sheet: Sheet, row: int, column: int, cell: str) -> float:
    if is_numeric(cell) and abs(as_number(cell)) < np.finfo(np.float32).max.item():
        return as_number(cell)
    found = f"{cell[:60]!r} is not a number" if cell.strip() else "the pixel is missing"
    raise TorchcapsError(f"{sheet.where(row)}, column {sheet.column_name(column)}: {found}")
