"""A table with a label and an image's pixels in each row, as on Kaggle."""

import operator
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from torchcaps.data.listing import natural_key
from torchcaps.data.parts import ArraySplit, RawSplit, RawSplits, ReadOptions
from torchcaps.data.readers.cells import read_labels
from torchcaps.data.readers.sheet import Sheet, is_index_heading, is_numeric, simplified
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


def label_column(sheet: Sheet) -> int | None:
    """The column of labels; None if the table has only pixels."""
    found = sheet.label_columns()
    if not found:
        pixels, found = _other_columns(sheet, [sheet.split_column()])
        if not found and round(len(pixels) ** 0.5) ** 2 == len(pixels):
            return None
        found = found or _likelier_end(sheet, min(pixels), max(pixels))
    if len(found) > 1:
        raise sheet.unclear_labels(found)
    return found[0]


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


def read(sheet: Sheet) -> RawSplits:
    """The table's splits: one, unless a column names them."""
    label = label_column(sheet)
    if label is None:
        raise TorchcapsError(f"{sheet.path} has pixels but no column of labels")
    column = sheet.split_column()
    splits = ["train"] if column is None else {sheet.split_of(row, column) for row in sheet.rows()}
    return {split: partial(_read_split, sheet, label, split) for split in sorted(splits)}


def _read_split(sheet: Sheet, label: int, split: str, options: ReadOptions) -> RawSplit:
    split_column = sheet.split_column()
    pixels, unused = _other_columns(sheet, [label, split_column])
    if len(pixels) < 2:
        raise TorchcapsError(f"{sheet.path} has no columns of pixels")
    if unused:
        notice("%s: not used: %s.", sheet.path, format_list([sheet.column_name(c) for c in unused]))
    pick, spool = operator.itemgetter(*pixels), Spool()
    numbers: list[int] = []
    answers: list[tuple[str]] = []
    shared: dict[str, tuple[str]] = {}
    batch: dict[int, Sequence[str]] = {}

    def flush() -> None:
        if batch:
            spool.append(_numbers(batch, sheet, pixels))
            batch.clear()

    with ProgressBar(f"Reading {sheet.path}", 0) as bar:
        for number, cells in sheet.rows():
            if sheet.split_of((number, cells), split_column) == split:
                numbers.append(number)
                answers.append(shared.setdefault(cells[label], (cells[label],)))
                batch[number] = pick(cells)
            if len(batch) * len(pixels) >= _BATCH_CELLS:
                flush()
                bar.advance(_BATCH_CELLS // len(pixels))
        flush()

    def chunks() -> Iterator[np.ndarray]:
        return (chunk.astype(np.float32) for chunk in spool)

    heading = simplified(sheet.column_name(label))
    found = read_labels(answers, heading, options, lambda index: sheet.where(numbers[index]))
    title = str(sheet.path) if split_column is None else f"{sheet.path} ({split})"
    return ArraySplit(title, found, lambda i: f"row {numbers[i]}", [sheet.path], chunks, options)


def _numbers(batch: dict[int, Sequence[str]], sheet: Sheet, columns: Sequence[int]) -> np.ndarray:
    lines = ["\t".join(cells).replace(",", ".") for cells in batch.values()]
    try:
        values = np.loadtxt(lines, np.float32, comments=None, delimiter="\t", ndmin=2)
        if values.shape != (len(batch), len(columns)) or not np.isfinite(values).all():
            raise ValueError
    except ValueError:
        values = np.array(
            [
                [
                    _number(cell, sheet, row, column)
                    for cell, column in zip(cells, columns, strict=True)
                ]
                for row, cells in batch.items()
            ],
            np.float32,
        )
    as_bytes = values.clip(0, 255).astype(np.uint8)
    return as_bytes if (as_bytes == values).all() else values


def _number(cell: str, sheet: Sheet, row: int, column: int) -> float:
    text = cell.strip().replace(",", ".").replace("−", "-")
    if is_numeric(text) and abs(float(text)) < np.finfo(np.float32).max.item():
        return float(text)
    found = f"{cell[:60]!r} is not a number" if text else "the pixel is missing"
    raise TorchcapsError(f"{sheet.where(row)}, column {sheet.column_name(column)}: {found}")
