"""A table with a signal in each row, as in the UCR archive."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from torchcaps.data import labels
from torchcaps.data.listing import ucr_split
from torchcaps.data.parts import ReadOptions
from torchcaps.data.readers.table.cells import whole
from torchcaps.data.readers.table.numbers import parse_samples
from torchcaps.data.readers.table.pixel_rows import PixelRows, packed_column, unpack
from torchcaps.data.readers.table.recording import is_clock
from torchcaps.data.readers.table.sheet import Sheet, is_index_heading, is_missing, is_numeric
from torchcaps.errors import TorchcapsError

_LAST_NUMBER = re.compile(r"[0-9]+(\.[0-9]+)?([eE]-?[0-9]+)?(?=[^0-9]*$)")
_MIN_SAMPLES = 4  # fewer numbered columns, such as age1 and age2, are no channel


class SignalRows(PixelRows):
    """Which columns of a table hold the samples and the labels; `packed` holds all the samples.

    With a run's shape in the options, the table need not have labels.
    """

    def __init__(self, sheet: Sheet, packed: int | None, options: ReadOptions) -> None:
        self._sheet, self._packed = sheet, packed
        sheet.widen()
        found = sheet.label_columns()
        columns = [c for c in range(sheet.width) if c not in (*found, *sheet.reserved, packed)]
        if sheet.headings:
            columns = [c for c in columns if not is_index_heading(sheet.headings[c])]
        elif len(columns) > 1 and _only_counts(sheet.values(columns[0]), options):
            columns = columns[1:]
        if packed is not None:
            self._channels, others = [[packed]], columns
        elif sheet.headings and (channels := _numbered(sheet.headings, columns)):
            self._channels, used = channels, {c for channel in channels for c in channel}
            others = [c for c in columns if c not in used]
            if not found and not others and len(channels) == 1:  # V1, V2… include the label
                others = _label_ends(sheet, columns, options)
                self._channels = [[c for c in channels[0] if c not in others]]
        else:
            others = [] if found else _label_ends(sheet, columns, options)
            if found:
                columns = [c for c in columns if not _is_text(sheet.values(c))]
            self._channels = [[c for c in columns if c not in others]]
        self.label_columns = found or others
        self._pixels = [column for channel in self._channels for column in channel]
        if len(self.label_columns) > 1 and (options.labelled or not sheet.headings):
            raise sheet.unclear_labels(self.label_columns)
        if packed is None and len(self._pixels) < 2:
            raise TorchcapsError(f"{sheet.path} has no columns of samples")
        if not self.label_columns and options.labelled and not options.from_run:
            raise TorchcapsError(
                f"{sheet.path}: no column looks like labels; name it with label_column, by its "
                f"heading or its number from 1 to {sheet.width}"
            )

    def describe(self) -> None:
        """Add the columns to the summary."""
        name = self._sheet.column_name
        if self._packed is not None:
            signals = f"a signal in each cell of {name(self._packed)!r}"
        else:
            spans = ", ".join(f"{name(c[0])!r} to {name(c[-1])!r}" for c in self._channels[:12])
            count = f"{len(self._channels)} channels of " if len(self._channels) > 1 else ""
            signals = f"{count}{len(self._channels[0]):,} samples a row from the columns {spans}"
        self._sheet.describe(signals, self._pixels, self.label_columns)

    def values(self, batch: dict[int, list[str]]) -> np.ndarray:
        """The rows with these numbers as [N,C,L], where NaN pads the shorter ones."""
        sheet, numbers, columns = self._sheet, list(batch), self._pixels
        if self._packed is None:
            rows = [[cells[column] for column in columns] for cells in batch.values()]
        else:
            rows = [unpack(cells[self._packed]) for cells in batch.values()]
            columns = columns * max(1, *map(len, rows))
            rows = [cells + ["nan"] * (len(columns) - len(cells)) for cells in rows]

        def where(row: int, column: int) -> str:
            return f"{sheet.where(numbers[row])}, column {sheet.column_name(columns[column])}"

        return parse_samples(rows, where).reshape(len(rows), len(self._channels), -1)

    def _restored(self, chunks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        return chunks


def has_a_sample_in_each_row(sheet: Sheet) -> bool:
    """Whether a table has a column of time, and columns that are named like channels."""
    is_timed = any(map(is_clock, sheet.headings)) and packed_column(sheet) is None
    return is_timed and not _numbered(sheet.headings, range(sheet.width))


def _numbered(headings: Sequence[str], columns: Sequence[int]) -> list[list[int]]:
    """The channels that headings such as `x0, x1… y0, y1…` or `0.0, 0.004…` stand for."""
    by_stem: dict[str, dict[int, float]] = defaultdict(dict)
    for column in columns:
        heading = headings[column].casefold()
        if number := _LAST_NUMBER.search(heading):
            stem = heading[: number.start()].removesuffix("-") + "#" + heading[number.end() :]
            by_stem[stem][column] = float(number[0])
    most = max(map(len, by_stem.values()), default=0)
    channels = [found for found in by_stem.values() if len(found) == most]
    if most < _MIN_SAMPLES or 2 * most * len(channels) < len(columns):
        return []
    names = [headings[column] for column in channels[0]]
    # A dash may be a minus sign, as in t-2, t-1, t0.
    is_in_order = any("-" in name for name in names) and names != sorted(names)
    return [list(c) if is_in_order else sorted(c, key=c.__getitem__) for c in channels]


def _is_text(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells if not is_missing(cell)]
    return 2 * sum(map(is_numeric, filled)) < len(filled)


def _only_counts(cells: Sequence[str], options: ReadOptions) -> bool:
    """Whether a column without a heading numbers the rows."""
    counting = any(cells == [str(n + first) for n in range(len(cells))] for first in (0, 1))
    return counting and len(cells) > len(options.class_names or range(10))


def _label_ends(sheet: Sheet, columns: Sequence[int], options: ReadOptions) -> list[int]:
    """Of the first and the last column, those that may hold the labels."""
    if len(columns) < 3:
        return []
    if ucr_split(sheet.path.name) and not sheet.headings:
        return [columns[0]]
    ends, middle = (columns[0], columns[-1]), columns[len(columns) // 2]
    if texts := [column for column in ends if _is_text(sheet.values(column))]:
        return texts
    if not options.labelled and options.shape and options.shape[1] == len(columns):
        return []
    # All rows count, since a table is often sorted by class.
    seen: dict[int, set[str]] = {column: set() for column in (*ends, middle)}
    for _, cells in sheet.rows():
        for column, names in seen.items():
            if len(names) < 10_000:
                names.add(whole(cells[column].strip()))

    def are_whole(column: int) -> bool:
        return all(re.fullmatch("-?[0-9]+", name) for name in seen[column])

    varied = [
        column
        for column in ends
        if are_whole(column) and len(seen[column]) > 1
        if not are_whole(middle) or len(seen[middle]) > 2 * len(seen[column])
    ]
    classes = {labels.clean_name(name) for name in options.class_names or ()}
    known = [column for column in ends if seen[column] <= classes]
    return [column for column in known if column in varied] or varied or known
