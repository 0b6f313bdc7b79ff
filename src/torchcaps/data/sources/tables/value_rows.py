"""A table with an input in each row: pixels as on Kaggle, or samples as in the UCR archive."""

import sys
from collections import defaultdict

import numpy as np

from torchcaps.data.axes import image_sides
from torchcaps.data.io.table import Row, parse_numbers, simplified
from torchcaps.data.manifest import Manifest, Stack
from torchcaps.data.request import Request
from torchcaps.data.sources.tables import columns
from torchcaps.data.sources.tables.cells import read_labels
from torchcaps.data.sources.tables.sheet import Sheet
from torchcaps.data.spool import Spool
from torchcaps.errors import TorchcapsError


class ValueRows:
    """Gathers the rows of each split. `packed` is a column that holds all values, and how many."""

    def __init__(self, sheet: Sheet, packed: tuple[int, int] | None) -> None:
        self.sheet, self._packed, self._are_signals = sheet, packed, sheet.request.dims == 1
        if packed:
            channels, labels = [[packed[0]]], sheet.label_columns() or sheet.others(packed[0])
        else:
            channels, labels = (columns.of_samples if self._are_signals else columns.of_pixels)(
                sheet
            )
        self._channels, self.label_columns = len(channels), labels
        self.columns = [column for channel in channels for column in channel]
        if len(labels) > 1 and (sheet.request.labelled or not sheet.headings):
            raise sheet.unclear_labels(labels)
        if not packed and len(self.columns) < 2:
            raise TorchcapsError(f"{sheet.path} has no columns of pixels or samples")
        self.size = packed[1] if packed else len(channels[0])
        self._spools: dict[str, Spool] = defaultdict(Spool)
        self._cases: dict[str, list[tuple[int, str, str]]] = defaultdict(list)

    def match(self, order: list[str]) -> None:
        """Take the columns in the `order` of an earlier table's headings, if they are the same."""
        names = {self.sheet.name(column).casefold(): column for column in self.columns}
        if not self.sheet.headings or len(names) < len(self.columns):
            return
        if not order:
            order += names
        elif names.keys() == set(order):
            self.columns = [names[name] for name in order]

    def describe(self) -> str:
        """Where the inputs come from."""
        name, size = self.sheet.name, self.size
        values = f"{size:,} {'samples' if self._are_signals else 'pixels'} a row"
        if self._packed:
            return f"{values} from {name(self._packed[0])!r}"
        if not self._are_signals:
            return values
        ends = zip(self.columns[::size][:12], self.columns[size - 1 :: size], strict=False)
        spans = ", ".join(f"{name(first)!r} to {name(last)!r}" for first, last in ends)
        count = f"{self._channels} channels of " if self._channels > 1 else ""
        return f"{count}{values} from the columns {spans}"

    def add(self, split: str, rows: list[Row]) -> None:
        """Keep the values of these rows, and of their text only the labels and the groups."""
        sheet, (label, *_) = self.sheet, self.label_columns or [0]
        if sheet.request.dims == 2:
            image_sides(self.size, sheet.path, sheet.request.shape)
        values = self._unpacked(rows) if self._packed else sheet.numbers(rows, self.columns)
        if self._are_signals:  # NaN pads the shorter ones
            self._spools[split].append(values.reshape(len(rows), self._channels, -1))
        else:
            self._spools[split].append(self._pixels(rows, values))
        group = label if sheet.group_column is None else sheet.group_column
        self._cases[split] += [(n, sys.intern(c[label]), sys.intern(c[group])) for n, c in rows]

    def _unpacked(self, rows: list[Row]) -> np.ndarray:
        inputs = [columns.unpack(cells[self.columns[0]]) for _, cells in rows]
        for (number, _), image in zip(rows, inputs, strict=True):
            if not self._are_signals and len(image) != self.size:
                cause = f"has {len(image):,} pixels, but the others have {self.size:,}"
                raise TorchcapsError(f"{self.sheet.where(number)} {cause}")
        size = max(1, *map(len, inputs))
        padded = [cells + ["nan"] * (size - len(cells)) for cells in inputs]
        return parse_numbers(padded, lambda row, _: self.sheet.where(rows[row][0], self.columns[0]))

    def _pixels(self, rows: list[Row], values: np.ndarray) -> np.ndarray:
        """The values as float32, or as bytes if that loses nothing."""
        if not (sound := abs(values) < np.finfo(np.float32).max).all():
            row, place = np.argwhere(~sound)[0]
            where = self.sheet.where(rows[row][0], self.columns[0 if self._packed else place])
            raise TorchcapsError(f"{where}: the pixel is missing or infinite")
        values = values.astype(np.float32)
        as_bytes = values.clip(0, 255).astype(np.uint8)
        return as_bytes if (as_bytes == values).all() else values

    def manifest(self, split: str, title: str, request: Request) -> Manifest:
        """The cases that were added to a split."""
        sheet, spool = self.sheet, self._spools[split]
        kind = np.result_type(*{chunk.dtype for chunk in spool})  # pixels are bytes only if all are
        numbers, texts, groups = zip(*self._cases.pop(split), strict=True)

        def where(index: int) -> str:
            return sheet.where(numbers[index])

        labels = None
        if request.labelled:
            heading = simplified(sheet.name(self.label_columns[0]))
            labels = read_labels([(text,) for text in texts], heading, request, where)
        is_grouped = request.labelled and sheet.group_column is not None
        return Manifest(
            title=title,
            inputs=Stack(
                len(numbers),
                lambda: (chunk.astype(kind) for chunk in spool),
                files=[sheet.path],
                channels_last=False if self._are_signals else None,
            ),
            labels=labels,
            groups=sheet.groups(groups, where) if is_grouped else None,
            stated_groups=sheet.stated() if is_grouped else None,
            name=lambda index: f"row {numbers[index]}",
            place=where,
            used_options=frozenset({"channels_last"}),
        )
