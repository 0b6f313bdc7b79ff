"""A table that is one recording: a row for each sample, and a column for each channel."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import numpy as np

from torchcaps.data import limits
from torchcaps.data.io import table
from torchcaps.data.io.formats import register_format
from torchcaps.data.io.table import Row, is_missing, is_numeric, simplified, used_width
from torchcaps.data.listing import words
from torchcaps.data.request import Request
from torchcaps.data.sample import Sample
from torchcaps.errors import TorchcapsError

_SUFFIXES = [text + gz for text in (".csv", ".tsv", ".tab", ".txt") for gz in ("", ".gz")]
_WAY_ON = "name the columns of samples with --channels, or pass over a title with --skip-rows"
_CLOCK_WORDS = {"time", "times", "timestamp", "timestamps", "date", "datetime", "elapsed"}
_COUNTER = re.compile(r"[nst]|ms|t(m?s|sec)|sec(ond)?s?|(sample|frame|step)s?(no|index|number)?")
_ABOUT = re.compile(r"(user|trial|session|record(ing)?)(id|no)?|digit")
_UNIT = re.compile(r"[(\[].+[)\]]|[kmuµμn]?([VAsgm]|Hz|Pa)(/.+)?|°.*|%|(?i:volts?|sec(onds?)?)")
_SECONDS = {
    "t?(s|secs?|seconds?)": 1,
    "t?ms(ec)?|milli(second)?s?": 1e-3,
    "[uμ]s": 1e-6,
    "ns": 1e-9,
}


def is_clock(heading: str) -> bool:
    """Whether a heading may stand for time, or for the number of a sample."""
    return bool(_CLOCK_WORDS & {*words(heading)} or _COUNTER.fullmatch(simplified(heading)))


class Recording(table.Table):
    """Where the samples of a file start, and what stands above them.

    Attributes:
        numeric: The columns of numbers, other than those of labels and of the subject.
        units: Of each column, from a row of units or from a heading such as `x (mV)`.
        is_wide: Whether each row is a channel instead, as `numpy.savetxt` writes [C,L].
    """

    def __init__(self, path: Path, request: Request) -> None:
        super().__init__(path, request.skip_rows)
        if self.separator == "," and _has_decimal_commas(self.head):
            self.separator = "\t"
            self.head = [(number, [",".join(cells)]) for number, cells in self.head]
        rows = [cells for _, cells in self.head]
        late = [cells for cells in rows[:: -1 - len(rows) // 8] if any(map(is_numeric, cells))]
        if not (late := late[: (len(late) + 1) // 2]):  # settings stand in the early rows
            raise self.refusal(f"{path} has no samples: its first rows hold no numbers", _WAY_ON)
        first = _first_sample(rows, _numeric_columns(late))
        self.first, self.width = self.head[first][0], max(map(used_width, [rows[first], *late]))
        self.units = self._read_headings(rows[:first])
        self.is_wide = not self.headings and len(rows) - first < min(self.width, table.HEAD_ROWS)
        self.numeric = [
            column
            for column in _numeric_columns([rows[first], *late])
            if not table.LABEL_HEADING.fullmatch(heading := simplified(self.name(column)))
            if not _ABOUT.fullmatch(heading) and not table.patient_headings([heading])
        ]

    def _read_headings(self, above: list[list[str]]) -> list[str]:
        """Take the headings from the last full row that holds no units, and return the units."""
        full = [n for n, cells in enumerate(above) if used_width(cells) == self.width]
        if above and used_width(above[-1]) > self.width > 1:  # a column of notes may be empty
            full, self.width = [len(above) - 1], used_width(above[-1])
        if not full:
            return [""] * self.width
        last = [cell.strip("' ") for cell in above[full[-1]][: self.width]]
        is_units = any(map(_UNIT.fullmatch, last)) or len(set(last)) < len(last)
        row = full[-1] - (is_units and full[-1] - 1 in full)
        self.set_headings(above[row])
        self.headings = [heading.strip("#' ") for heading in self.headings]
        if len(below := above[row + 1 :]) == 1:
            return [cell.strip("()[]'- ") for cell in below[0]] + [""] * self.width
        return ["".join(re.findall(r"[(\[]([^(\[]+)[)\]]$", text)) for text in self.headings]

    def samples(
        self, columns: Sequence[int], chosen: Sequence[int]
    ) -> Iterator[tuple[list[Row], np.ndarray]]:
        """Some rows at a time, and their values. With `chosen` channels, events are passed over."""
        # An event has nothing in the channels, and fills a column that samples leave empty.
        start = next(cells for number, cells in self.head if number == self.first)
        spare = [column for column in range(self.width) if not any(start[column : column + 1])]
        for batch in self.batches():
            if chosen and spare:
                batch = [
                    (number, cells)
                    for number, cells in batch
                    if any(cells[c] for c in chosen) or not any(cells[c] for c in spare)
                ]
            try:
                if batch:
                    yield batch, self.numbers(batch, columns)
            except TorchcapsError as error:
                raise self.refusal(str(error), f"if it is no sample, {_WAY_ON}") from None

    def find_channels(self, series: dict[int, np.ndarray]) -> list[int]:
        """The columns that count neither time nor samples, if that is certain."""
        found = [column for column in series if not self._is_count(column, series[column])]
        while len(found) > 1 and found[0] < 2 and _rises_evenly(series[found[0]]):
            found.pop(0)
        if not found:
            raise self.refusal(f"{self.path} has no column of samples", _WAY_ON)
        for column in found if len(found) > 1 and not self.headings else ():
            if len(series[column]) >= 8 and _counts(series[column]) and np.ptp(series[column]):
                cause = f"{self.path}: column {column + 1} rises like a clock, but has no heading"
                raise self.refusal(cause, _WAY_ON)
        return found

    def _is_count(self, column: int, values: np.ndarray) -> bool:
        heading = self.headings[column] if self.headings else self.name(column)
        if _CLOCK_WORDS & {*words(heading)}:
            return True
        # T and NO may be channels, so a short name needs the values on its side.
        is_short = is_clock(heading) or table.INDEX_HEADING.fullmatch(simplified(heading))
        return bool(is_short) and _counts(values)

    def seconds_per_unit(self, column: int, times: np.ndarray) -> float | None:
        """What a clock counts in, if it says so, holds Unix time, or shows fractions of seconds."""
        named = words(self.units[column]) or words(self.name(column))[-1:]
        for pattern, seconds in _SECONDS.items():
            if re.fullmatch(pattern, "".join(named)):
                return seconds
        if self.units[column]:
            return None
        unix = (seconds for seconds in _SECONDS.values() if 1e9 < times[0] * seconds < 4e9)
        is_fine = 0 < times[-1] - times[0] < len(times) - 1
        return next(unix, 1 if is_fine and self.headings and is_clock(self.name(column)) else None)


@register_format(dims=1, suffixes=_SUFFIXES, fallback=True)
def read_recording(path: Path, request: Request) -> Sample:
    """The channels of a table, with the names, the units and the rate that it states."""
    file = Recording(path, request)
    chosen = [] if request.channels is None else file.columns(str(request.channels))
    if file.is_wide:
        values = np.concatenate([part for _, part in file.samples(range(file.width), ())])
        if max(chosen, default=0) >= len(values):
            raise TorchcapsError(f"{path} has a channel in each row, and only {len(values)} rows")
        return Sample(values[chosen or slice(None)], notes=("Recordings: a channel in each row.",))
    clocks = [c for c, heading in enumerate(file.headings) if is_clock(heading)]
    columns = [*chosen, *(c for c in file.numeric if not chosen or c in {*clocks} - {*chosen})]
    parts, numbers, stamps = [], list[int](), list[str]()
    for batch, part in file.samples(columns, chosen) if columns else ():
        parts.append(part)
        numbers += [number for number, _ in batch]
        stamps += [cells[c] for c in clocks[:1] if c not in columns for _, cells in batch]
        limits.check_values(path, (len(columns), len(numbers)), 1)
    if not parts:
        raise file.refusal(f"{path} has no column of samples", _WAY_ON)
    series = dict(zip(columns, np.concatenate(parts).T, strict=True))
    channels = chosen or file.find_channels(series)
    values = np.stack([series[column] for column in channels], axis=1).T
    _refuse_gaps(file, values, numbers)

    times, unit = np.zeros(1), None
    unused = [column for column in range(file.width) if column not in channels]
    if timed := [c for c in clocks or unused if c in unused and c in series]:
        times, unit = series[timed[0]], file.seconds_per_unit(timed[0], series[timed[0]])
    with suppress(ValueError, OverflowError, OSError):
        if stamps and unit is None:
            times, unit = np.array([datetime.fromisoformat(s).timestamp() for s in stamps]), 1
    steps = np.diff(times[~np.isnan(times)])
    usual = np.median(steps) if len(steps) else 0
    is_uneven = len(steps) and (steps.min() < 0 or (usual > 0 and steps.max() > 2.5 * usual))
    note = f"Recordings: channels from the columns {file.names(channels)}"
    note += f", from row {file.first} on" if file.first > 2 else ""
    units = tuple(file.units[column] for column in channels)
    first = file.fitted(next(row for row in file.head if row[0] == file.first))[1]
    patient = next((first[c].strip() for c in table.patient_headings(file.headings)), None)
    return Sample(
        values,
        # Times are rounded in print, so further digits would tell equal rates apart.
        rate=float(f"{1 / (steps.mean() * unit):.5g}")
        if unit and usual and not is_uneven
        else None,
        channel_names=tuple(simplified(file.headings[c]) for c in channels if file.headings),
        units=units if any(units) else (),
        patient=patient or None,
        notes=(f"{note}; not used: {file.names(unused)}." if unused else f"{note}.",),
        caveats=("the times are uneven, but the samples are taken one after another",)
        if is_uneven
        else (),
    )


def _refuse_gaps(file: Recording, values: np.ndarray, numbers: Sequence[int]) -> None:
    missing = np.isnan(values)
    end = np.flatnonzero(~missing.all(axis=0)).max(initial=-1) + 1
    gaps = [numbers[row] for row in np.flatnonzero(missing[:, :end].any(axis=0))[:1]]
    # In a single column, a missing sample is an empty line. Some programs double every line.
    if file.width == 1 and len(steps := np.diff(numbers[:end])):
        gaps += [numbers[row] + 1 for row in np.flatnonzero(steps > steps.min())[:1]]
    if gaps:
        cause = (
            f"{file.where(min(gaps))} has a gap (NaN), but only a recording's end may be missing"
        )
        raise file.refusal(cause, f"if it is no sample, {_WAY_ON}")


def _numeric_columns(rows: Sequence[list[str]]) -> list[int]:
    return sorted({c for cells in rows for c, cell in enumerate(cells) if is_numeric(cell)})


def _first_sample(rows: Sequence[list[str]], columns: Sequence[int]) -> int:
    """The first row of numbers in these columns, or one just above that has a gap or a typo."""
    sound = (n for n, cells in enumerate(rows) if {*_numeric_columns([cells])} >= {*columns})
    first = next(sound, len(rows) - 1)
    while first:
        cells, higher = rows[first - 1], rows[: first - 1]
        is_headed = any(len(row) == len(cells) and not _numeric_columns([row]) for row in higher)
        has_value = any(is_numeric(cell) or re.fullmatch("#[A-Z/0]+[!?]", cell) for cell in cells)
        if not ((is_headed and has_value) or all(is_numeric(c) or is_missing(c) for c in cells)):
            break
        first -= 1
    # pandas writes 0, 1, 2… above unnamed columns.
    cells, below = rows[first], rows[first + 1 : first + 20]
    numbers = cells[1:] if cells[0] == "" else cells
    if not below or numbers != [str(n) for n in range(len(numbers))]:
        return first
    return first + (len(cells) > 2 or not cells[0] or all(re.search("[.,eE]", c[0]) for c in below))


def _rises_evenly(values: np.ndarray) -> bool:
    """Whether a column starts like a clock or a counter, perhaps rounded."""
    steps = np.diff(values[~np.isnan(values)][: table.HEAD_ROWS])
    return len(steps) > 2 and bool(steps.min() > 0 and steps.max() < 1.51 * steps.min())


def _counts(values: np.ndarray) -> bool:
    """Whether a column all but never falls, or counts in ones and starts again."""
    steps = np.diff(values[np.isfinite(values)])
    is_rising = (steps > 0).sum() >= 49 * (steps < 0).sum()
    return bool(is_rising or 4 * (steps == 1).sum() >= 3 * len(steps))


def _has_decimal_commas(head: Sequence[Row]) -> bool:
    """Whether what looks like two columns is one, of numbers such as `-0,05`."""
    pairs = []
    for _, cells in head:
        if len(cells) > 1 and is_numeric(cells[0]):
            pairs.append(",".join(cells))
            if not re.fullmatch(r"-?\d+,\d+([eE][+-]?\d+)?", pairs[-1]):
                return False
    above = [cells for _, cells in head if not is_numeric(cells[0])]
    has_one_heading = bool(pairs and above) and len(above[-1]) == 1
    return has_one_heading or any(re.search(r"^-0,|,0\d", pair) for pair in pairs)
