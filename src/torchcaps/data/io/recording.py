"""A table that is one recording: a row for each sample, and a column for each channel."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from torchcaps.data import limits
from torchcaps.data.labels import clean_name
from torchcaps.data.listing import words
from torchcaps.data.readers.table.numbers import parse_samples
from torchcaps.data.readers.table.sheet import (
    Delimited,
    Row,
    as_number,
    is_index_heading,
    is_label_heading,
    is_missing,
    is_numeric,
    simplified,
    used_width,
)
from torchcaps.data.remarks import remark
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list

_BATCH_ROWS = 2**14
_CLOCK_WORDS = {"time", "times", "timestamp", "timestamps", "date", "datetime", "elapsed"}
_COUNTER = re.compile(r"[nst]|ms|t(m?s|sec)|sec(ond)?s?|(sample|frame|step)s?(no|index|number)?")
_NUMBER_OR_ERROR = r"[-+−]?([\d.,]+(e[-+]?\d+)?|[Ii]nf(inity)?)|#[A-Z/0]+[!?]"
_ABOUT = re.compile(r"(subject|patient|participant|user|trial|session|record(ing)?)(id|no)?")


class Recording(Delimited):
    """Which rows and columns of a file hold samples.

    Attributes:
        channels: The columns that do.
        is_wide: Whether each row is a channel instead, as `numpy.savetxt` writes [C,L].
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, dims=1)
        if _has_decimal_commas(self.start) and self.separator == ",":
            self.separator = "\t"
            self.start = list(itertools.islice(self.filled_rows(), len(self.start)))
        counts = [sum(map(is_numeric, cells)) for _, cells in self.start]
        usual = Counter(filter(None, counts[::-1])).most_common(1)
        if not usual:
            raise TorchcapsError(f"{path} has no samples: no row of it holds numbers")
        table = [cells for _, cells in self.start]
        first = counts.index(usual[0][0])
        while first and _is_flawed_sample(table, first - 1):
            first -= 1
        first += _numbers_columns(table[first:])
        self._first, self._sample = self.start[first][0], table[first:]
        self._width = max(map(used_width, self._sample[:20]))
        # Of two rows of headings, the second has the units.
        full = [cells for cells in table[:first] if used_width(cells) == self._width]
        named = next(iter(full[-2:]), []) if full[-2:] == table[:first][-2:] else (full or [[]])[-1]
        self._headings = [clean_name(cell).strip("#' ") for cell in named[: self._width]]
        self.is_wide = not self._headings and len(self._sample) < min(self._width, self.SAMPLE_ROWS)
        self._clock: int | None = None
        self.channels = list(range(self._width)) if self.is_wide else self._find_channels()

    @property
    def channel_names(self) -> tuple[str, ...]:
        """The channels' headings, if there are any."""
        return tuple(simplified(self._headings[c]) for c in self.channels if self._headings)

    @property
    def is_timed(self) -> bool:
        """Whether a heading says that the rows are moments."""
        return any(map(is_clock, self._headings))

    def describe(self) -> str:
        """What the columns are used for."""
        if self.is_wide:
            return "a channel in each row"
        uses = f"channels from the columns {self._names(self.channels)}"
        unused = [c for c in range(self._width) if c not in self.channels]
        if self._first > 2:
            uses += f", from row {self._first} on"
        return f"{uses}; not used: {self._names(unused)}" if unused else uses

    def read(self) -> np.ndarray:
        """The samples [C,L]."""
        columns = [*self.channels, *([] if self._clock is None else [self._clock])]
        rows, parts, numbers = self._rows(), [], list[int]()
        while batch := list(itertools.islice(rows, _BATCH_ROWS)):
            numbers += [number for number, _ in batch]
            limits.check_values(self.path, (len(self.channels), len(numbers)), 1)

            def where(row: int, column: int, batch: list[Row] = batch) -> str:
                return f"{self.where(batch[row][0])}, column {self._name(columns[column])}"

            parts.append(parse_samples([[cells[c] for c in columns] for _, cells in batch], where))
        values = np.concatenate(parts)
        if self.is_wide:
            return values
        self._refuse_gaps(values[:, : len(self.channels)], numbers)
        if self._clock is not None and len(steps := np.diff(values[:, -1])):
            usual = np.median(steps)
            if steps.min() < 0 or (usual > 0 and steps.max() > 2.5 * usual):
                remark(
                    "the times are uneven, but the samples are taken one after another", self.path
                )
        return values[:, : len(self.channels)].T

    def _rows(self) -> Iterator[Row]:
        for number, cells in self.filled_rows():
            if number < self._first:
                continue
            if len(cells) > self._width and used_width(cells) > self._width:
                raise TorchcapsError(
                    f"{self.where(number)} has {used_width(cells)} cells, "
                    f"but the rows above it have {self._width}"
                )
            yield number, cells + [""] * (self._width - len(cells))

    def _refuse_gaps(self, values: np.ndarray, numbers: Sequence[int]) -> None:
        recorded = np.flatnonzero(~np.isnan(values).all(axis=1))
        end = recorded[-1] + 1 if len(recorded) else 0
        gaps = [numbers[row] for row in np.flatnonzero(np.isnan(values[:end]).any(axis=1))[:1]]
        # In a single column, a missing sample is an empty line. Some programs double every line.
        if len(steps := np.diff(numbers[:end])) and self._width == 1:
            gaps += [numbers[row] + 1 for row in np.flatnonzero(steps > steps.min())[:1]]
        if gaps:
            raise TorchcapsError(
                f"{self.where(min(gaps))} has a gap (NaN); only a recording's end may be missing"
            )

    def _find_channels(self) -> list[int]:
        filled = {column: self._values(column) for column in range(self._width)}
        numeric = [c for c, cells in filled.items() if 4 * sum(map(is_numeric, cells)) > len(cells)]
        found = [c for c in numeric if not (self._headings and _is_no_channel(self._headings[c]))]
        clocks = [c for c in numeric if self._headings and is_clock(self._headings[c])]
        while len(found) > 1 and found[0] < 2 and _rises_evenly(filled[found[0]]):
            clocks.append(found.pop(0))
        if not found and len(numeric) > 0 and not _rises_evenly(filled[numeric[-1]]):
            found = [c for c in numeric[-1:] if _COUNTER.fullmatch(simplified(self._headings[c]))]
        if not found:
            names = self._names(range(self._width))
            raise TorchcapsError(f"{self.path} has no column of samples among {names}")
        self._clock = next((c for c in clocks if c not in found), None)
        return found

    def _values(self, column: int) -> list[str]:
        cells = (cells[column] for cells in self._sample if column < len(cells))
        return [cell.strip() for cell in cells if not is_missing(cell)]

    def _name(self, column: int) -> str:
        return (self._headings and self._headings[column]) or str(column + 1)

    def _names(self, columns: Sequence[int]) -> str:
        return format_list([self._name(column) for column in columns], 12)


def _is_flawed_sample(table: Sequence[Sequence[str]], row: int) -> bool:
    """Whether a row above the first sound one has a gap or a typo, and is no title."""
    cells = table[row]
    if all(is_numeric(cell) or is_missing(cell) for cell in cells):
        return True
    headings = (above for above in table[:row] if not any(map(is_numeric, above)))
    is_below_headings = any(len(above) == len(cells) for above in headings)
    return is_below_headings and any(re.fullmatch(_NUMBER_OR_ERROR, cell.strip()) for cell in cells)


def is_clock(heading: str) -> bool:
    """Whether a column counts time or samples."""
    return bool(_CLOCK_WORDS & {*words(heading)} or _COUNTER.fullmatch(simplified(heading)))


def _is_no_channel(heading: str) -> bool:
    plain = simplified(heading)
    is_label = plain != "y" and is_label_heading(plain)
    return (
        is_label or is_index_heading(heading) or is_clock(heading) or bool(_ABOUT.fullmatch(plain))
    )


def _rises_evenly(cells: Sequence[str]) -> bool:
    """Whether a column is a clock or a counter, perhaps rounded."""
    if len(cells) < 4 or not all(map(is_numeric, cells)):
        return False
    steps = np.diff(list(map(as_number, cells)))
    return bool(steps.min() > 0 and steps.max() < 1.51 * steps.min())


def _numbers_columns(table: Sequence[Sequence[str]]) -> bool:
    """Whether the first row is the 0, 1, 2… that pandas writes above unnamed columns."""
    first, rest = [cell.strip() for cell in table[0]], table[1:20]
    numbers = first[1:] if first[0] == "" else first
    if not rest or numbers != [str(n) for n in range(len(numbers))]:
        return False
    has_fractions = all(re.search("[.,eE]", cell) for cells in rest for cell in cells[:1])
    return first[0] == "" or len(numbers) > 2 or has_fractions


def _has_decimal_commas(rows: Sequence[Row]) -> bool:
    """Whether what looks like two columns is one, of numbers such as `-0,05`."""
    pairs = [",".join(cells) for _, cells in rows[1:] if len(cells) > 1]
    if not pairs or not all(re.fullmatch(r"-?\d+,\d+([eE][+-]?\d+)?", pair) for pair in pairs):
        return False
    return len(rows[0][1]) == 1 or any(re.search(r"^-0,|,0\d", pair) for pair in pairs)
