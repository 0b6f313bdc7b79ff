"""A table that lists picture files and their labels."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from torchcaps.data import damage, labels
from torchcaps.data.kinds import NOUNS
from torchcaps.data.listing import split_mentioned
from torchcaps.data.parts import RawSplit, ReadOptions
from torchcaps.data.readers.folders import picture_files
from torchcaps.data.readers.table.cells import mark, read_groups, read_labels
from torchcaps.data.readers.table.locating import Locator, MissingPictureError
from torchcaps.data.readers.table.sheet import Row, Sheet, is_index_heading, simplified
from torchcaps.errors import TorchcapsError
from torchcaps.messages import warn

_FILE_HEADING = re.compile(
    r"(image|img|picture|photo|scan|volume|record|recording)?(file)?(name|path|id)?s?"
)
_NUMBERED_LABEL = re.compile(r"(label|class|category|tag)[0-9]+")


def file_column(sheet: Sheet) -> int | None:
    """The column of file names: by its endings, or else by its heading."""
    columns = range(min(sheet.width, 1000))
    headings = [simplified(heading) for heading in sheet.headings]
    named = [c for c, text in enumerate(headings) if text and _FILE_HEADING.fullmatch(text)]
    ending = [
        c for c in columns if 2 * sum(map(sheet.names_file, sheet.values(c))) >= len(sheet.sample)
    ]
    found = [column for column in ending if column in named] or ending
    found = found or [column for column in named if headings[column] != "id"] or named
    return found[0] if found else None


def _mostly_marks(cells: Sequence[str]) -> bool:
    return 3 * sum(mark(cell) is None for cell in cells) <= len(cells)


def _label_columns(sheet: Sheet, files: int) -> tuple[list[int], bool]:
    """The columns of labels, and whether each of them stands for one class."""
    found, headings = sheet.label_columns(), sheet.headings
    others = found or [
        column
        for column in range(sheet.width)
        if column not in (files, *sheet.reserved)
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


class FileList:
    """Which columns of a table name the pictures and hold their labels."""

    def __init__(self, sheet: Sheet, files: int) -> None:
        self._sheet, self._files = sheet, files
        self._locator = Locator(sheet.path, sheet.dims)
        self.label_columns, self._are_classes = _label_columns(sheet, files)

    def describe(self) -> None:
        """Add the columns to the summary."""
        pictures = f"{NOUNS[self._sheet.dims]}s from {self._sheet.column_name(self._files)!r}"
        self._sheet.describe(pictures, [self._files], self.label_columns)

    def read(self, split: str, options: ReadOptions) -> RawSplit:
        """The pictures of one split."""
        sheet, columns = self._sheet, self.label_columns
        folder = split_mentioned(sheet.path.name) if sheet.split_column is None else split
        listed: dict[Path, list[Row]] = {}
        missing = []
        for number, cells in sheet.rows(split):
            try:
                path = self._locator.find(cells[self._files], folder, sheet.where(number))
            except MissingPictureError as error:
                missing.append(str(error))
            else:
                listed.setdefault(path, []).append((number, cells))
        if not listed:
            raise TorchcapsError(damage.listed(missing, 3))
        pictures = list(listed.values())
        repeated = next((rows for rows in pictures if len(rows) > 1), None)
        if repeated and not options.multi_label:
            warn(
                f"{sheet.path}, rows {repeated[0][0]} and {repeated[1][0]} list the same picture; "
                "such a picture counts once, with the labels of all its rows"
            )

        def where(index: int) -> str:
            return sheet.where(pictures[index][0][0])

        names = [sheet.column_name(column) for column in columns]
        if self._are_classes:
            table = np.array([np.any(list(map(self._marks, rows)), axis=0) for rows in pictures])
            if len(set(names)) < len(names):
                raise TorchcapsError(f"{sheet.path} has two columns with the same heading")
            counts = table.sum(axis=1)
            if options.multi_label is None and (counts.min(), counts.max()) == (0, 1):
                warn(
                    f"{where(counts.argmin())} has no label, so this is taken for multi-label data"
                )
            found = labels.from_table(table, names)
        else:
            texts = [[cells[c] for _, cells in rows for c in columns] for rows in pictures]
            found = read_labels(texts, simplified(names[0]), options, where)
        files = [rows[0][1][self._files].strip() for rows in pictures]
        raw = picture_files(sheet.title(split), found, list(listed), files, options)
        if (column := sheet.group_column) is not None:
            raw.groups = read_groups([rows[0][1][column] for rows in pictures], where)
        return replace(raw, place=where, unreadable=missing)

    def _marks(self, row: Row) -> list[bool]:
        marks = [mark(row[1][column]) for column in self.label_columns]
        if None in marks:
            column = self.label_columns[marks.index(None)]
            raise TorchcapsError(
                f"{self._sheet.where(row[0])}, column {self._sheet.column_name(column)}: "
                f"expected 0 or 1, not {row[1][column][:60]!r}"
            )
        return list(map(bool, marks))
