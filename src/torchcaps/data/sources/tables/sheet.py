"""A table with a case in each row: its start, and its columns of labels, splits and groups."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from torchcaps.data.io import table
from torchcaps.data.io.formats import has_input_suffix
from torchcaps.data.io.table import Row, as_numbers, is_missing, simplified, used_width
from torchcaps.data.listing import split_mentioned, split_named
from torchcaps.data.manifest import StatedGroups
from torchcaps.data.request import Request
from torchcaps.data.sources.patients import is_placeholder
from torchcaps.data.sources.tables.cells import mark, read_groups
from torchcaps.errors import TorchcapsError

_FER_SPLITS = {"publictest": "validation", "privatetest": "test"}  # as FER-2013 is used
_SPLIT_HEADINGS = ("split", "set", "subset", "usage", "partition", "dataset", "phase")


def is_mostly_numbers(cells: Sequence[str]) -> bool:
    """Whether a row could be pixels and a label."""
    start = [cell for cell in cells[:64] if not is_missing(cell)]
    return len(start) >= 5 and len(as_numbers(start)) >= 0.6 * len(start)


def _is_label_heading(text: str) -> bool:
    return text in ("y", "digit") or table.LABEL_HEADING.fullmatch(text) is not None


def _split_in_cell(cell: str) -> str | None:
    return split_named(cell) or _FER_SPLITS.get(simplified(cell))


def _is_axis(cells: Sequence[str]) -> bool:
    """Whether a row's numbers only rise or only fall, as times and wavelengths do."""
    steps = np.diff(as_numbers(cells[2:-1]))
    return len(steps) >= 8 and bool((steps > 0).all() or (steps < 0).all())


class Sheet(table.Table):
    """A table of cases. Its `sample` is the rows of data in its head, each `width` cells long."""

    def __init__(self, path: Path, request: Request, *, finds_patients: bool = True) -> None:
        self.request, self.names_file = request, partial(has_input_suffix, dims=request.dims)
        super().__init__(path, request.skip_rows, self.names_file)
        start, has_headings = self._find_start([cells for _, cells in self.head])
        self._rows = self.head[start + has_headings :]
        if not self._rows:
            raise TorchcapsError(f"{path} has no rows of data")
        self.first, self._title = self._rows[0][0], self.head[:start]
        usual = Counter(used_width(cells) for _, cells in self._rows).most_common(1)[0][0]
        self.resize(used_width(self.head[start][1]) if has_headings else usual)
        self.set_headings(self.head[start][1] if has_headings else [])
        self.patient_columns = table.patient_headings(self.headings if finds_patients else ())

    def resize(self, width: int) -> None:
        """Give the table so many columns."""
        self.width, self.sample = width, [(row + [""] * width)[:width] for _, row in self._rows]

    def values(self, column: int) -> list[str]:
        """The filled cells of a column, within the sample."""
        return [cell for cells in self.sample if (cell := cells[column].strip())]

    def others(self, *taken: int | None) -> list[int]:
        """The columns but these, those of splits and groups, and those that number the rows."""
        indices = [
            c
            for c, text in enumerate(self.headings)
            if table.INDEX_HEADING.fullmatch(simplified(text))
        ]
        about = {self.split_column, self.group_column, *self.patient_columns}
        return sorted({*range(self.width)} - {*taken, *indices} - about)

    def label_columns(self) -> list[int]:
        """The columns that the user named, or else the one whose heading means a label."""
        if (wanted := self.request.label_column) is not None:
            if self.split_column in (found := self.columns(str(wanted))):
                raise TorchcapsError(f"{self.path}: {wanted!r} cannot be both labels and splits")
            return found
        headings = [simplified(heading) for heading in self.headings]
        found = [c for c in self.others() if headings and _is_label_heading(headings[c])]
        if "x" in headings:  # then y is a coordinate, or a letter
            found = [column for column in found if headings[column] != "y"]
        found = [column for column in found if headings[column] in ("label", "labels")] or found
        if len(found) > 1:
            raise self.unclear_labels(found)
        return found

    def unclear_labels(self, columns: Iterable[int]) -> TorchcapsError:
        """The error for labels that could be in any of these columns."""
        advice = "say with label_column which column holds the labels, or which do"
        return TorchcapsError(f"{self.path}: {advice}: {self.names(columns, 8)}")

    def _given(self, name: str | None) -> int | None:
        try:
            return None if name is None else self.columns(str(name))[0]
        except TorchcapsError:
            if self.request.from_run or split_mentioned(self.path.name) in ("validation", "test"):
                return None
            raise

    @cached_property
    def group_column(self) -> int | None:
        """The column of groups that the user named, or else one whose heading says so."""
        if (given := self._given(self.request.group_column)) is not None:
            return given
        found, headings = list(self.patient_columns), list(map(simplified, self.headings))
        if self.request.label_column is not None or {"label", "labels", "class"} & {*headings}:
            found += [c for c, text in enumerate(headings) if text in ("group", "groups")]
        taken = [self.split_column]
        with suppress(TorchcapsError):
            if found and self.request.label_column is not None:
                taken += self.columns(str(self.request.label_column))
        found = [column for column in found if column not in taken]
        # One that names nobody in most rows gives way to the next.
        filled = (c for c in found if 2 * self._placeholders(c) < len(self.sample))
        return next(filled, next(iter(found), None))

    def _placeholders(self, column: int) -> int:
        return sum(is_placeholder(cells[column]) for cells in self.sample)

    def stated(self) -> StatedGroups | None:
        """The origin of the groups, unless there are none or the user named their column."""
        if (column := self.group_column) is None or column == self._given(
            self.request.group_column
        ):
            return None
        return StatedGroups(f"the column {self.name(column)!r}", column in self.patient_columns)

    def groups(self, cells: Sequence[str], where: Callable[[int], str]) -> np.ndarray:
        """Each case's group, from its cell in the column of groups."""
        return read_groups(cells, where, needed=self.stated() is None)

    @cached_property
    def split_column(self) -> int | None:
        """The column that assigns rows to splits, if there is one."""
        found = (
            column
            for column, text in enumerate(map(simplified, self.headings))
            if text in _SPLIT_HEADINGS and text != simplified(str(self.request.label_column))
            if text == "split" or any(map(_split_in_cell, self.values(column)))
        )
        given = self._given(self.request.split_column)
        return next(found, None) if given is None else given

    @cached_property
    def _flagged(self) -> tuple[str, str] | None:
        """The splits that false and true stand for, if the user named a column of these."""
        column = self._given(self.request.split_column)
        if column is None or any(map(_split_in_cell, self.values(column))):
            return None
        if "train" not in (heading := simplified(self.name(column))):
            return "train", "test" if "test" in heading else "validation"
        if re.search("test|val", heading):
            raise TorchcapsError(
                f"{self.path}: the heading {self.name(column)!r} leaves open which split "
                "true stands for; call it is_train, is_valid or is_test"
            )
        return "test", "train"

    def split_of(self, row: Row) -> str:
        """The split that a row belongs to."""
        cell = "train" if self.split_column is None else row[1][self.split_column]
        if self._flagged and "-" not in cell and (flag := mark(cell)) is not None:
            return self._flagged[flag]
        if split := _split_in_cell(cell):
            return split
        raise TorchcapsError(
            f"{self.where(row[0])}: the split must be train, validation or test, or with "
            f"split_column true or false, not {cell[:60]!r}"
        )

    def used_options(self) -> set[str]:
        """Those that name a column of this table."""
        given = {
            "split_column": self.request.split_column,
            "group_column": self.request.group_column,
        }
        used = {option for option, name in given.items() if self._given(name) is not None}
        return used if self.request.label_column is None else used | {"label_column"}

    def notes(self, inputs: str, columns: Iterable[int], labels: Sequence[int]) -> tuple[str, ...]:
        """What each column is used for."""
        labels = labels if self.request.labelled else []
        uses = [inputs, f"labels from {self.names(labels, 20)}"] if labels else [inputs]
        if self.split_column is not None:
            meaning = f" (true is {self._flagged[1]})" if self._flagged else ""
            uses.append(f"splits from {self.names([self.split_column])}{meaning}")
        if self.group_column is not None and not self.stated():
            uses.append(f"groups from {self.names([self.group_column])}")
        notes, used = [", ".join(uses)], {*columns, *labels, self.split_column, self.group_column}
        if unused := [c for c in range(self.width) if c not in used and self.values(c)]:
            notes.append(f"columns not used: {self.names(unused, 20)}")
        if self._title:
            notes.append(f"rows up to {self._title[-1][0]} are taken for a title")
        return tuple(f"{self.path.name}: {note}." for note in notes)

    def _find_start(self, rows: Sequence[list[str]]) -> tuple[int, bool]:
        """Which of these rows starts the table, and whether it holds headings."""
        filled = [sum(map(bool, map(str.strip, cells))) for cells in rows]
        usual = max(filled[::-1], key=filled.count, default=0)
        wanted = simplified(str(self.request.label_column or "label"))
        data = next((n for n, cells in enumerate(rows) if self._is_data(cells, wanted)), None)
        above = [n for n, count in enumerate(filled[:data]) if count >= 2]

        def is_heading(text: str) -> bool:
            # Where nothing shows which rows are data, a `y` is likelier a label that means yes.
            return text == wanted or (_is_label_heading(text) and (text, data) != ("y", None))

        named = [n for n in above if any(map(is_heading, map(simplified, rows[n])))]
        full = [n for n in named or above if filled[n] >= usual - 1]
        if data is None:
            return (full or above or [0])[0], True
        is_open = not full and self.request.dims == 1 and self.request.skip_rows is None
        if is_open and list(map(_is_axis, rows[data : data + 3])) == [True, False, False]:
            cause = f"{self.where(self.head[data][0])} could be a signal, or headings"
            raise self.refusal(cause, "pass over it with --skip-rows, or give 0 to keep it")
        return (full[-1], True) if full else (data, False)

    def _is_data(self, cells: list[str], label_heading: str) -> bool:
        if any(map(self.names_file, cells[:64] + cells[-4:])):
            return True
        if self.request.dims == 1:  # the headings of samples may be numbers
            ends = {end for end in map(simplified, cells[:4] + cells[-4:]) if not end.isdecimal()}
            if ends & {label_heading, "class", "target"} or (not cells[0] and _is_axis(cells)):
                return False
        # pandas heads unnamed columns 0, 1, 2…
        numbers = [cell.strip() for cell in cells if table.is_numeric(cell)]
        counts = (numbers == [str(n + first) for n in range(len(numbers))] for first in (0, 1))
        return is_mostly_numbers(cells) and not any(counts)
