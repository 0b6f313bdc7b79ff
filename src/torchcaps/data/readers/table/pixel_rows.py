"""A table with a label and an image's pixels in each row, as on Kaggle."""

import itertools
import math
import operator
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from torchcaps.data.listing import natural_key
from torchcaps.data.parts import ArraySplit, RawSplit, ReadOptions
from torchcaps.data.readers.table.cells import read_labels
from torchcaps.data.readers.table.sheet import Sheet, is_index_heading, is_numeric, simplified
from torchcaps.data.spool import Spool
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list, notice
from torchcaps.progress import ProgressBar

_BATCH_CELLS = 2**17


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
        values = sorted({float(cell.replace(",", ".")) for cell in cells})
        return 0 if len(values) < 2 else 1 + bool((np.diff(values) == 1).all())

    if likeness(first) == likeness(last):
        return [first, last]
    column = max(first, last, key=likeness)
    notice("%s: column %d is taken for the labels.", sheet.path, column + 1)
    return [column]


class PixelRows:
    """Which column of a table holds the labels; none, if it has only pixels."""

    def __init__(self, sheet: Sheet) -> None:
        found = sheet.label_columns()
        if not found:
            pixels, found = _other_columns(sheet, [sheet.split_column])
            if not found and math.isqrt(len(pixels)) ** 2 != len(pixels):
                found = _likelier_end(sheet, min(pixels), max(pixels))
        if len(found) > 1:
            raise sheet.unclear_labels(found)
        self._sheet, self.label_columns = sheet, found

    def read(self, split: str, options: ReadOptions) -> RawSplit:
        """The images of one split."""
        sheet, (label,) = self._sheet, self.label_columns
        pixels, unused = _other_columns(sheet, [label, sheet.split_column])
        if len(pixels) < 2:
            raise TorchcapsError(f"{sheet.path} has no columns of pixels")
        if unused:
            notice("%s: not used: %s.", sheet.path, format_list([*map(sheet.column_name, unused)]))
        pick, spool, rows = operator.itemgetter(*pixels), Spool(), sheet.rows(split)
        numbers: list[int] = []
        answers: list[tuple[str]] = []
        with ProgressBar(f"Reading {sheet.path}", 0) as bar:
            while batch := dict(itertools.islice(rows, math.ceil(_BATCH_CELLS / len(pixels)))):
                numbers += batch
                answers += [(sys.intern(cells[label]),) for cells in batch.values()]
                spool.append(_numbers({row: pick(batch[row]) for row in batch}, sheet, pixels))
                bar.advance(len(batch))

        def chunks() -> Iterator[np.ndarray]:
            return (chunk.astype(np.float32) for chunk in spool)

        heading = simplified(sheet.column_name(label))
        title, files = sheet.title(split), [sheet.path]
        found = read_labels(answers, heading, options, lambda index: sheet.where(numbers[index]))
        return ArraySplit(title, found, lambda i: f"row {numbers[i]}", files, chunks, options)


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
    text = cell.strip().replace(",", ".").replace("−", "-")
    if is_numeric(text) and abs(float(text)) < np.finfo(np.float32).max.item():
        return float(text)
    found = f"{cell[:60]!r} is not a number" if text else "the pixel is missing"
    raise TorchcapsError(f"{sheet.where(row)}, column {sheet.column_name(column)}: {found}")
