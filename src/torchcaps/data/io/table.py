"""Delimited text as spreadsheets save it: its encoding, separator, headings and rows."""

import csv
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import charset_normalizer

from torchcaps.data import limits
from torchcaps.data.kinds import has_input_suffix
from torchcaps.data.labels import clean_name, is_number
from torchcaps.data.listing import split_mentioned, split_named
from torchcaps.data.parts import ReadOptions
from torchcaps.data.readers.files import unpacked
from torchcaps.data.readers.table.cells import mark
from torchcaps.data.summary import mark_used, note
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list, warn

Row = tuple[int, list[str]]  # its number as a spreadsheet shows it, and its cells

_SEPARATORS = "\t;|,"  # on a tie the rarer wins: commas also turn up in numbers and in names
_SAMPLE_CHARACTERS = 2**20
_ENCODING_BYTES = _MAX_CELL_CHARACTERS = 2**24
_NARROW_ENCODINGS = ["utf_8", "cp1252"]
_WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_LABEL_HEADING = re.compile(
    r"(labels?|class(es)?|categor(y|ies)|targets?|tags?)(names?|ids?)?|y|digit"
)
_FER_SPLITS = {"publictest": "validation", "privatetest": "test"}  # as FER-2013 is used
_SPLIT_HEADINGS = ("split", "set", "subset", "usage", "partition", "dataset", "phase")


def simplified(heading: str) -> str:
    """A heading without letter case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", clean_name(heading).casefold())


def is_index_heading(heading: str) -> bool:
    """Whether a column only numbers the rows, as pandas and R write it."""
    return re.fullmatch(r"|id|index|idx|row|no|unnamed\d+", simplified(heading)) is not None


def is_numeric(cell: str) -> bool:
    """Whether a cell is a number, with a decimal point or a decimal comma."""
    return is_number(_plain_number(cell))


def as_number(cell: str) -> float:
    """The value of a cell that `is_numeric`."""
    return float(_plain_number(cell))


def _plain_number(cell: str) -> str:
    return cell.strip().replace(",", ".").replace("−", "-")


def is_missing(cell: str) -> bool:
    """Whether a cell stands for no number."""
    return cell.strip().casefold() in ("", "nan", "na", "n/a", "#n/a", "null", "none", "?")


def is_label_heading(text: str) -> bool:
    """Whether a simplified heading means a label."""
    return _LABEL_HEADING.fullmatch(text) is not None


def is_mostly_numbers(cells: Sequence[str]) -> bool:
    """Whether a row could be pixels and a label."""
    start = [cell for cell in cells[:64] if not is_missing(cell)]
    return len(start) >= 5 and sum(map(is_numeric, start)) >= 0.6 * len(start)


def _counts_up(cells: Sequence[str]) -> bool:
    """Whether a row holds 0, 1, 2…, the headings that pandas gives to unnamed columns."""
    numbers = [cell.strip() for cell in cells if is_numeric(cell)]
    return any(numbers == [str(n + first) for n in range(len(numbers))] for first in (0, 1))


def _filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def used_width(cells: Sequence[str]) -> int:
    """How many cells a row has up to its last filled one."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)


class Delimited:
    """Delimited text on disk.

    Attributes:
        start: Its first rows that are not empty.
    """

    SAMPLE_ROWS = 200

    def __init__(self, path: Path, dims: int) -> None:
        self.path, self.dims = path, dims
        # One cell may hold all of an image's pixels.
        csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
        self._encoding = _encoding(path)
        self.separator = ","
        lines, size = [], 0
        for line in self._lines():
            if line.strip(_SEPARATORS + " \r\n"):
                lines.append(line)
                size += len(line)
            if len(lines) >= self.SAMPLE_ROWS or (size > _SAMPLE_CHARACTERS and len(lines) > 12):
                break
        self.separator = _separator(lines, self.names_file)
        self.start = list(itertools.islice(self.filled_rows(), len(lines)))

    def names_file(self, cell: str) -> bool:
        """Whether a cell names a picture, a recording or a volume, whichever is read."""
        return has_input_suffix(cell, self.dims)

    def where(self, number: int) -> str:
        """A row's place, for messages."""
        return f"{self.path}, row {number}"

    def _lines(self) -> Iterator[str]:
        with (
            unpacked(self.path) as file,
            io.TextIOWrapper(file, self._encoding, newline="") as text,
        ):
            try:
                while line := text.readline(limits.MAX_LINE_CHARACTERS):
                    if len(line) == limits.MAX_LINE_CHARACTERS or "\0" in line:
                        raise TorchcapsError(
                            f"{self.path} is not a table: it has a zero byte, or a line over the "
                            f"limit of {limits.MAX_LINE_CHARACTERS:,} characters"
                        )
                    line = line.lstrip("\ufeff").rstrip("\x1a")
                    yield line.strip(" \t\r\n") + "\n" if self.separator == " " else line
            except UnicodeError as error:
                raise TorchcapsError(f"{self.path} is not text; save it as UTF-8") from error

    def filled_rows(self) -> Iterator[Row]:
        """Every row that is not empty."""
        reader = csv.reader(self._lines(), delimiter=self.separator, skipinitialspace=True)
        number = 0
        try:
            for number, cells in enumerate(reader, 1):
                if any(map(str.strip, cells)):
                    yield number, cells
        except csv.Error as error:
            raise TorchcapsError(f"{self.where(number + 1)}: {error}; is a quote open?") from error


class Sheet(Delimited):
    """A table on disk, of which only the first rows have been read.

    Attributes:
        headings: One for each column, or none.
        sample: The first rows of data, each `width` cells long.
    """

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options.dims)
        self._options = options
        self._label_column, self._has_warned = self._options.label_column, False
        rows = self.start
        start, has_headings = self._find_start(rows) if rows else (0, False)
        self._last_title = rows[start - 1][0] if start else 0
        self._heading_cells = rows[start][1] if has_headings else None
        rows = rows[start + has_headings :]
        if not rows:
            raise TorchcapsError(f"{path} has no rows of data")
        self._first = rows[0][0]
        headings = [clean_name(cell).lstrip("# ") for cell in self._heading_cells or ()]
        usual = Counter(used_width(cells) for _, cells in rows).most_common(1)[0][0]
        self.width = used_width(headings) or usual
        self.headings = headings[: self.width]
        self.sample = [(cells + [""] * self.width)[: self.width] for _, cells in rows]

    def widen(self) -> None:
        """Without headings, make room for the longest row, since signals differ in length."""
        if not self.headings:
            self.width = max(
                used_width(cells) for n, cells in self.filled_rows() if n >= self._first
            )
            rows = (cells for number, cells in self.start if number >= self._first)
            self.sample = [(cells + [""] * self.width)[: self.width] for cells in rows]

    def column_name(self, column: int) -> str:
        """A column's heading, or else its number."""
        return (self.headings and self.headings[column]) or str(column + 1)

    def values(self, column: int) -> list[str]:
        """The filled cells of a column, within the sample."""
        return [cell for cells in self.sample if (cell := cells[column].strip())]

    def rows(self, split: str | None = None) -> Iterator[Row]:
        """The rows of data, or those of one split, `width` cells long."""
        if self._encoding == "cp1252" and not self._has_warned:
            self._has_warned = True
            warn(f"{self.path} is not UTF-8 and is read as Windows-1252; check its class names")
        if self._last_title:
            note(f"{self.path.name}: rows up to {self._last_title} are taken for a title.")
        for number, cells in self.filled_rows():
            if number < self._first or cells == self._heading_cells:  # joined files repeat it
                continue
            if len(cells) != self.width:
                if used_width(cells) > self.width:
                    raise TorchcapsError(
                        f"{self.where(number)} has {used_width(cells)} cells, but the table has "
                        f"{self.width} columns; a cell with {self.separator!r} in it needs quotes"
                    )
                cells = (cells + [""] * self.width)[: self.width]
            if split is None or self.split_of((number, cells)) == split:
                yield number, cells

    def label_columns(self) -> list[int]:
        """The columns that the user named, or else the one whose heading means a label."""
        if self._label_column is not None:
            wanted = str(self._label_column)
            names = [wanted] if wanted in self.headings else wanted.split(",")
            found = [self._column(name) for name in names]
            if self.split_column in found:
                raise TorchcapsError(f"{self.path}: {wanted!r} cannot be both labels and splits")
            mark_used("label_column")
            return found
        headings = [simplified(heading) for heading in self.headings]
        found = [c for c, heading in enumerate(headings) if is_label_heading(heading)]
        found = [column for column in found if column not in self.reserved]
        if "x" in headings:  # then y is a coordinate, or a letter
            found = [column for column in found if headings[column] != "y"]
        if len(found) > 1:
            found = [c for c in found if headings[c] in ("label", "labels")] or found
        if len(found) > 1:
            raise self.unclear_labels(found)
        return found

    def unclear_labels(self, columns: Iterable[int]) -> TorchcapsError:
        """The error for labels that could be in any of these columns."""
        return TorchcapsError(
            f"{self.path}: say with label_column which column holds the labels, or which do: "
            f"{format_list([self.column_name(column) for column in columns], 8)}"
        )

    @cached_property
    def split_column(self) -> int | None:
        """The column that assigns rows to splits, if there is one."""
        if (given := self._given_column("split_column")) is not None:
            return given
        for column, heading in enumerate(map(simplified, self.headings)):
            if self._label_column is not None and simplified(str(self._label_column)) == heading:
                continue
            if heading in _SPLIT_HEADINGS and (
                heading == "split" or any(map(_split_in_cell, self.values(column)))
            ):
                return column
        return None

    @cached_property
    def group_column(self) -> int | None:
        """The column of groups, if the user named one."""
        return self._given_column("group_column")

    @property
    def reserved(self) -> list[int | None]:
        """The columns that hold neither labels nor images."""
        return [self.split_column, self.group_column]

    def _given_column(self, option: str) -> int | None:
        name = getattr(self._options, option)
        if name is None:
            return None
        try:
            column = self._column(str(name))
        except TorchcapsError:
            if self._options.from_run or split_mentioned(self.path.name) in ("validation", "test"):
                return None
            raise
        mark_used(option)
        return column

    @cached_property
    def _flagged_splits(self) -> tuple[str, str] | None:
        """The splits that false and true stand for, if the user named a column of these."""
        column = self._given_column("split_column")
        if column is None or any(map(_split_in_cell, self.values(column))):
            return None
        heading = simplified(self.column_name(column))
        if "train" in heading and re.search("test|val", heading):
            raise TorchcapsError(
                f"{self.path}: the heading {self.column_name(column)!r} leaves open which split "
                "true stands for; call it is_train, is_valid or is_test"
            )
        if "train" in heading:
            return "test", "train"
        return "train", "test" if "test" in heading else "validation"

    def split_of(self, row: Row) -> str:
        """The split that a row belongs to."""
        cell = "train" if self.split_column is None else row[1][self.split_column]
        flag = None if cell.strip().startswith("-") else mark(cell)
        if self._flagged_splits and flag is not None:
            return self._flagged_splits[flag]
        if split := _split_in_cell(cell):
            return split
        raise TorchcapsError(
            f"{self.where(row[0])}: the split must be train, validation or test, or with "
            f"split_column true or false, not {cell[:60]!r}"
        )

    def title(self, split: str) -> str:
        """The name of a split's rows, for messages and for the cache."""
        if self.split_column is None:
            return str(self.path)
        return f"{self.path} ({self.column_name(self.split_column)}: {split})"

    def describe(self, images: str, image_columns: Iterable[int], labels: Sequence[int]) -> None:
        """Add to the summary what each column is used for."""
        uses = [images]
        if not self._options.labelled:
            labels = []
        else:
            uses.append(f"labels from {self._names(labels)}")
        if self.split_column is not None:
            meaning = f" (true is {self._flagged_splits[1]})" if self._flagged_splits else ""
            uses.append(f"splits from {self._names([self.split_column])}{meaning}")
        if self.group_column is not None:
            uses.append(f"groups from {self._names([self.group_column])}")
        note(f"{self.path.name}: {', '.join(uses)}.")
        used = {*image_columns, *labels, *self.reserved}
        if unused := [c for c in range(self.width) if c not in used and self.values(c)]:
            note(f"{self.path.name}: columns not used: {self._names(unused)}.")

    def _names(self, columns: Sequence[int]) -> str:
        return format_list([self.column_name(column) for column in columns], 20)

    def _column(self, name: str) -> int:
        for spelled in (clean_name, simplified):
            found = [c for c, text in enumerate(self.headings) if spelled(text) == spelled(name)]
            if len(found) == 1:
                return found[0]
        if name.strip().isdecimal() and 1 <= int(name) <= self.width:
            return int(name) - 1
        columns = format_list([self.column_name(column) for column in range(self.width)], 8)
        raise TorchcapsError(f"{self.path} has no single column {name!r}; it has {columns}")

    def _find_start(self, rows: Sequence[Row]) -> tuple[int, bool]:
        """Which of these rows starts the table, and whether it holds headings."""
        table = [cells for _, cells in rows]
        usual = Counter(map(_filled, table[::-1])).most_common(1)[0][0]
        first_data = next((i for i, cells in enumerate(table) if self._is_data(cells)), None)
        above = [i for i, cells in enumerate(table[:first_data]) if _filled(cells) >= 2]
        wanted = simplified(str(self._label_column or "label"))

        def is_heading(text: str) -> bool:
            # Where nothing shows which rows are data, a `y` is likelier a label that means yes.
            is_label = text == "y" and first_data is None
            return text == wanted or (not is_label and is_label_heading(text))

        named = [i for i in above if any(map(is_heading, map(simplified, table[i])))]
        full = [i for i in named or above if _filled(table[i]) >= usual - 1]
        if first_data is None:
            return (full or above or [0])[0], True
        return (full[-1], True) if full else (first_data, False)

    def _is_data(self, cells: list[str]) -> bool:
        if any(map(self.names_file, cells[:64] + cells[-4:])):
            return True
        # The headings of samples may be their times.
        ends = map(simplified, cells[:4] + cells[-4:]) if self.dims == 1 else ()
        named = (simplified(str(self._label_column or "label")), "class", "target")
        if any(end in named and not end.isdecimal() for end in ends):
            return False
        return is_mostly_numbers(cells) and not _counts_up(cells)


def _split_in_cell(cell: str) -> str | None:
    return split_named(cell) or _FER_SPLITS.get(simplified(cell))


def _encoding(path: Path) -> str:
    with unpacked(path) as file:
        sample = bytearray(file.read(_ENCODING_BYTES))
        while not sample[-4:].isascii() and (more := file.read(4)):  # not within a character
            sample += more
    if sample.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise TorchcapsError(f"{path} is a workbook or an archive, not text; save it as CSV")
    # A short table does not look like prose, so no encoding is refused for its looks.
    known = _WIDE_ENCODINGS if sample[:1000].count(0) > 2 else _NARROW_ENCODINGS
    found = charset_normalizer.from_bytes(sample, cp_isolation=known, threshold=math.inf)
    names = [match.encoding for match in found]
    return names[0] if names and "utf_8" not in names else "utf_8"


def _separator(lines: Sequence[str], names_file: Callable[[str], bool]) -> str:
    """The separator that sets file names apart, and cuts the most lines into as many cells."""
    if lines and (declared := re.match(r'"?sep=([^"\r\n])', lines[0], re.IGNORECASE)):
        return declared[1]

    def merit(separator: str) -> tuple[int, int]:
        try:
            rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
        except csv.Error:
            return 0, 0
        rows = [cells for cells in rows if len(cells) > 1]
        named = sum(any(map(names_file, cells[:16])) for cells in rows)
        return named, max(Counter(map(len, rows)).values(), default=0)

    merits = {separator: merit(separator) for separator in _SEPARATORS}
    best = max(merits, key=merits.__getitem__)
    if merits[best][1] * 2 < len(lines) and merit(" ") > merits[best]:
        return " "
    return best if merits[best][1] else ","
