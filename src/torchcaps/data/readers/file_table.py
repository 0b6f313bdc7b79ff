"""A table that lists picture files and their labels."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from torchcaps.data import labels
from torchcaps.data.listing import split_mentioned
from torchcaps.data.parts import RawSplit, RawSplits, ReadOptions
from torchcaps.data.pictures import has_image_suffix
from torchcaps.data.readers.cells import mark, read_labels
from torchcaps.data.readers.folders import picture_files
from torchcaps.data.readers.locating import Locator
from torchcaps.data.readers.sheet import Row, Sheet, is_index_heading, simplified
from torchcaps.errors import TorchcapsError
from torchcaps.messages import notice, warn

_FILE_HEADING = re.compile(r"(image|img|picture|photo)?(file)?(name|path|id)?s?")
_NUMBERED_LABEL = re.compile(r"(label|class|category|tag)[0-9]+")


def file_column(sheet: Sheet) -> int | None:
    """The column of file names: by its endings, or else by its heading."""
    columns = range(min(sheet.width, 1000))
    headings = [simplified(heading) for heading in sheet.headings]
    named = [c for c, text in enumerate(headings) if text and _FILE_HEADING.fullmatch(text)]
    ending = [
        c for c in columns if 2 * sum(map(has_image_suffix, sheet.values(c))) >= len(sheet.sample)
    ]
    found = [column for column in ending if column in named] or ending
    if len(found) > 1:
        notice("%s: the pictures are those of column %s.", sheet.path, sheet.column_name(found[0]))
    found = found or [column for column in named if headings[column] != "id"] or named
    return found[0] if found else None


def _mostly_marks(cells: Sequence[str]) -> bool:
    return 3 * sum(mark(cell) is None for cell in cells) <= len(cells)


def label_columns(sheet: Sheet, files: int) -> tuple[list[int], bool]:
    """The columns of labels, and whether each of them stands for one class."""
    found, headings = sheet.label_columns(), sheet.headings
    others = found or [
        column
        for column in range(sheet.width)
        if column not in (files, sheet.split_column())
        and (not is_index_heading(headings[column]) if headings else sheet.values(column))
    ]
    if len(others) < 2:
        return others, False
    if headings and all(_mostly_marks(sheet.values(column)) for column in others):
        return others, True
    numbered = [c for c in others if _NUMBERED_LABEL.fullmatch(simplified(sheet.column_name(c)))]
    if not found and not numbered:
        raise sheet.unclear_labels(others)
    return found or numbered, False


def read(sheet: Sheet, files: int) -> RawSplits:
    """The table's splits: one, unless a column names them."""
    columns, are_classes = label_columns(sheet, files)
    if not columns:
        raise TorchcapsError(f"{sheet.path} lists files but has no column of labels")
    column = sheet.split_column()
    splits = ["train"] if column is None else {sheet.split_of(row, column) for row in sheet.rows()}
    reader = partial(_read_split, sheet, Locator(sheet.path), files, columns, are_classes)
    return {split: partial(reader, split) for split in sorted(splits)}


def _read_split(
    sheet: Sheet,
    locator: Locator,
    files: int,
    columns: Sequence[int],
    are_classes: bool,
    split: str,
    options: ReadOptions,
) -> RawSplit:
    split_column = sheet.split_column()
    folder = split_mentioned(sheet.path.name) if split_column is None else split
    listed: dict[Path, list[Row]] = {}
    for number, cells in sheet.rows():
        if sheet.split_of((number, cells), split_column) == split:
            path = locator.find(cells[files], folder, sheet.where(number))
            listed.setdefault(path, []).append((number, cells))
    pictures = list(listed.values())
    repeated = next((rows for rows in pictures if len(rows) > 1), None)
    if repeated and not options.multi_label:
        warn(
            f"{sheet.path}, rows {repeated[0][0]} and {repeated[1][0]} list the same picture; "
            "such a picture counts once, with the labels of all its rows"
        )

    def where(index: int) -> str:
        return sheet.where(pictures[index][0][0])

    if are_classes:
        table = [np.any([_marks(sheet, row, columns) for row in rows], axis=0) for rows in pictures]
        names = [sheet.column_name(column) for column in columns]
        if len(set(names)) < len(names):
            raise TorchcapsError(f"{sheet.path} has two columns with the same heading")
        counts = np.sum(table, axis=1)
        if options.multi_label is None and (counts.min(), counts.max()) == (0, 1):
            warn(
                f"{where(int(counts.argmin()))} has no label, so this is taken for multi-label data"
            )
        found = labels.from_table(np.array(table), names)
    else:
        texts = [[cells[c] for _, cells in rows for c in columns] for rows in pictures]
        found = read_labels(texts, simplified(sheet.column_name(columns[0])), options, where)
    title = str(sheet.path) if split_column is None else f"{sheet.path} ({split})"
    part = picture_files(
        title, found, list(listed), [rows[0][1][files].strip() for rows in pictures]
    )
    part.place = where
    return part


def _marks(sheet: Sheet, row: Row, columns: Sequence[int]) -> list[bool]:
    number, cells = row
    for column in columns:
        if mark(cells[column]) is None:
            raise TorchcapsError(
                f"{sheet.where(number)}, column {sheet.column_name(column)}: "
                f"expected 0 or 1, not {cells[column][:60]!r}"
            )
    return [bool(mark(cells[column])) for column in columns]
