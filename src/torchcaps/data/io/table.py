"""Delimited text as spreadsheets save it: its rows, under their numbers, and their values."""

import csv
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from torchcaps.data import limits
from torchcaps.data.io.streams import unpacked
from torchcaps.data.labels import clean_name
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list

Row = tuple[int, list[str]]  # its number as a spreadsheet shows it, and its cells

HEAD_ROWS = 200
INDEX_HEADING = re.compile(r"|id|index|idx|row|no|unnamed\d+")
LABEL_HEADING = re.compile(r"(labels?|class(es)?|categor(y|ies)|targets?|tags?)(names?|ids?)?")
_ID = "(ids?|uids?|no|nr|num|numbers?|names?|codes?|keys?|identifiers?|idx|index)"
_PATIENT_HEADINGS = (  # the widest group first; a bare `person` may be a class
    rf"(id)?patients?|.*(patient|subject|participant){_ID}|pid|mrn",
    "(id)?(subject|subj|participant)s?",
    rf"(pat|pt|sub|subj|person|individual|speaker|writer|user|donor|animal|mouse){_ID}",
    rf"(case|study|lesion|slide|group){_ID}(?<!name)",
)
_SEPARATORS = "\t;|,"  # on a tie the rarer wins: commas also turn up in numbers and in names
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# A table is no prose, so its looks must not count: the first encoding that decodes it all wins.
_ANY_LOOKS: dict[str, Any] = {"steps": 1, "chunk_size": 1, "threshold": math.inf}
_NUMBER = re.compile(r"[-+−]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][-+−]?[0-9]+)?")
_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none", "?")
_BATCH_CELLS = 2**17
_FEW_CELLS = 2**12  # for fewer, a call of pandas takes longer than NumPy's slower parser


def simplified(heading: str) -> str:
    """A heading without letter case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", clean_name(heading).casefold())


def patient_headings(headings: Iterable[str]) -> list[int]:
    """The places of the headings that stand for patients or the like, the likeliest first."""
    texts = [(place, simplified(text)) for place, text in enumerate(headings)]
    patterns = map(re.compile, _PATIENT_HEADINGS)
    return [place for pattern in patterns for place, text in texts if pattern.fullmatch(text)]


def _plain(text: str) -> str:
    return text.replace(",", ".").replace("−", "-")


def is_numeric(cell: str) -> bool:
    """Whether a cell is a number, with a decimal point or a decimal comma."""
    return _NUMBER.fullmatch(cell.strip()) is not None


def is_missing(cell: str) -> bool:
    """Whether a cell stands for no number."""
    return cell.strip().casefold() in _MISSING


def used_width(cells: Sequence[str]) -> int:
    """How many cells a row has up to its last filled one."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)


def as_numbers(cells: Iterable[str]) -> np.ndarray:
    """The values of those cells that are numbers."""
    return np.array([float(_plain(cell)) for cell in cells if is_numeric(cell)])


class Table:
    """A table on disk, of which only the head has been read. A subclass finds where data starts.

    The `csv` module cuts the rows, since pandas cannot tell a blank row from one of missing
    values, and needs the number of columns before it has seen the titles.

    Attributes:
        head: The first rows that are not empty.
        first: The number of the first row of data.
        headings: One for each of the `width` columns, or none.
    """

    def __init__(
        self, path: Path, skip_rows: int | None, names_file: Callable[[str], bool] | None = None
    ) -> None:
        import charset_normalizer

        if skip_rows is not None and skip_rows < 0:
            raise TorchcapsError(f"skip_rows must be 0 or more, not {skip_rows}")
        with unpacked(path) as file:
            start = file.read(2**24)
            while not start[-4:].isascii() and (more := file.read(4096)):  # end with a whole letter
                start += more
        if start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
            raise TorchcapsError(f"{path} is a workbook or an archive, not text; save it as CSV")
        match = charset_normalizer.from_bytes(start, cp_isolation=_ENCODINGS, **_ANY_LOOKS).best()
        if match is None:
            raise TorchcapsError(f"{path} is not text; save it as UTF-8")
        self.path, self.encoding, self.first = path, match.encoding, (skip_rows or 0) + 1
        self.width, self.headings, self._heading_cells = 0, list[str](), list[str]()
        # One cell may hold all of an image's pixels.
        csv.field_size_limit(max(csv.field_size_limit(), 2**24))
        filled = (line for line in itertools.islice(self._lines(), skip_rows, None) if line.strip())
        lines = list(itertools.islice(filled, 12))
        lines += itertools.islice(filled, min(HEAD_ROWS - 12, 2**24 // (1 + len("".join(lines)))))
        self.separator = _separator(lines, names_file)
        self.head = list(itertools.islice(self.filled_rows(), len(lines)))

    def set_headings(self, cells: list[str]) -> None:
        """Name the columns. A row that repeats these cells, as in joined files, is no data."""
        self._heading_cells = cells
        self.headings = [clean_name(cell).lstrip("# ") for cell in cells[: self.width]]

    def name(self, column: int) -> str:
        """A column's heading, or else its number."""
        return (self.headings and self.headings[column]) or str(column + 1)

    def names(self, columns: Iterable[int], limit: int = 12) -> str:
        """Some columns, for messages."""
        return format_list(list(map(self.name, columns)), limit)

    def where(self, row: int, column: int | None = None) -> str:
        """The place of a row or a cell, for messages."""
        return f"{self.path}, row {row}" + (
            "" if column is None else f", column {self.name(column)}"
        )

    def refusal(self, cause: str, way_on: str) -> TorchcapsError:
        """The error for a layout that is left open, with the first rows."""
        shown = (f"row {n}: {self.separator.join(cells)[:60]!r}" for n, cells in self.head[:4])
        return TorchcapsError(f"{cause}; {way_on}. It starts with {', '.join(shown)}")

    def columns(self, wanted: str) -> list[int]:
        """The columns that an option names, by headings, wildcards or numbers from 1."""
        names = [wanted] if wanted in self.headings else wanted.split(",")
        return list(dict.fromkeys(column for name in names for column in self._matching(name)))

    def _matching(self, name: str) -> list[int]:
        name, headings = clean_name(name), list(enumerate(self.headings))
        if "*" in name and (found := [c for c, text in headings if fnmatchcase(text, name)]):
            return found
        for spelled in (clean_name, simplified):
            if len(found := [c for c, text in headings if spelled(text) == spelled(name)]) == 1:
                return found
        if name.isdecimal() and 1 <= int(name) <= self.width:
            return [int(name) - 1]
        columns = self.names(range(self.width), 8)
        raise TorchcapsError(f"{self.path} has no single column {name!r}; it has {columns}")

    def _lines(self) -> Iterator[str]:
        with unpacked(self.path) as file, io.TextIOWrapper(file, self.encoding) as text:
            while block := text.read(2**14) + text.readline(limits.MAX_LINE_CHARACTERS):
                if len(block) >= limits.MAX_LINE_CHARACTERS or "\0" in block:
                    raise TorchcapsError(
                        f"{self.path} is not a table in UTF-8: it has a zero byte, or a line over "
                        f"the limit of {limits.MAX_LINE_CHARACTERS:,} characters"
                    )
                yield from re.findall(r".*\n|.+", block.replace("\ufeff", "").rstrip("\x1a"))

    def filled_rows(self) -> Iterator[Row]:
        """Every row from the `first` that is not empty."""
        lines = map(str.strip, self._lines()) if self.separator == " " else self._lines()
        reader, number = csv.reader(lines, delimiter=self.separator, skipinitialspace=True), 0
        try:
            for number, cells in enumerate(reader, 1):
                if number >= self.first and any(map(str.strip, cells)):
                    yield number, cells
        except csv.Error as error:
            raise TorchcapsError(f"{self.where(number + 1)}: {error}; is a quote open?") from error

    def fitted(self, row: Row) -> Row:
        """A row with `width` cells."""
        number, cells = row
        if used_width(cells) > self.width:
            raise TorchcapsError(
                f"{self.where(number)} has {used_width(cells)} cells, but the table has "
                f"{self.width} columns; a cell with {self.separator!r} in it needs quotes"
            )
        return number, (cells + [""] * self.width)[: self.width]

    def batches(self) -> Iterator[list[Row]]:
        """The rows of data, `width` cells long, some at a time."""
        rows = (row for row in self.filled_rows() if row[1] != self._heading_cells)
        cells = max(self.width, sum(map(len, self.head[-1][1])) // 8)  # a cell may hold many values
        while batch := list(itertools.islice(rows, math.ceil(_BATCH_CELLS / cells))):
            yield [row if len(row[1]) == self.width else self.fitted(row) for row in batch]

    def numbers(self, rows: Sequence[Row], columns: Sequence[int]) -> np.ndarray:
        """These cells as float64 [rows, columns], with NaN for those that are missing."""
        pick = itemgetter(*columns)
        picked = [pick(cells) if len(columns) > 1 else [pick(cells)] for _, cells in rows]
        return parse_numbers(picked, lambda row, c: self.where(rows[row][0], columns[c]))


def parse_numbers(rows: Sequence[Sequence[str]], where: Callable[[int, int], str]) -> np.ndarray:
    """Rows of equally many cells as float64, with NaN for the missing. `where` names a cell."""
    shape = (len(rows), len(rows[0]))
    with suppress(ValueError):
        if math.prod(shape) < _FEW_CELLS:
            lines = [_plain("\t".join(cells)) or "nan" for cells in rows]
            return np.loadtxt(lines, comments=None, delimiter="\t").reshape(shape)
        import pandas as pd

        # Only since pandas 3.1 is the default exact to the last digit, and the option deprecated.
        exact = {"float_precision": "round_trip"} if pd.__version__ < "3.1" else {}
        text = io.StringIO(_plain("\n".join(map("\n".join, rows))) + "\n")
        found = pd.read_csv(text, header=None, dtype=float, skip_blank_lines=False, **exact)
        return found.to_numpy().reshape(shape)
    values = np.full(shape, np.nan)
    for row, column in np.ndindex(shape):  # for rarer spellings, and to name the cell at fault
        if is_numeric(cell := rows[row][column]):
            values[row, column] = float(_plain(cell))
        elif not is_missing(cell):
            raise TorchcapsError(f"{where(row, column)}: {cell[:60]!r} is not a number")
    return values


def _separator(lines: Sequence[str], names_file: Callable[[str], bool] | None) -> str:
    """The separator that sets file names apart, and cuts the most lines into as many cells."""
    text = "".join(lines)
    if declared := re.match(r'"?sep=([^"\n])', text, re.IGNORECASE):
        return declared[1]

    def merit(separator: str) -> tuple[int, int]:
        with suppress(csv.Error):
            reader = csv.reader(
                lines if separator in text else (), delimiter=separator, skipinitialspace=True
            )
            rows = [cells for cells in reader if len(cells) > 1]
            named = sum(any(map(names_file, cells[:16])) for cells in rows) if names_file else 0
            return named, max(Counter(map(len, rows)).values(), default=0)
        return 0, 0

    merits = {separator: merit(separator) for separator in _SEPARATORS}
    best = max(merits, key=merits.__getitem__)
    if merits[best][1] * 2 < len(lines) and merit(" ") > merits[best]:
        return " "
    return best if merits[best][1] else ","
