"""What `predict` is given, as a stream of a model's inputs."""

import contextvars
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from torchcaps.data import damage, limits
from torchcaps.data.kinds import NOUNS
from torchcaps.data.listing import find_inputs
from torchcaps.data.medical import MissingExtraError
from torchcaps.data.parts import ReadOptions, array_chunks, index_name
from torchcaps.data.pixels import (
    Shape,
    as_array,
    as_unit,
    check_numeric,
    extremes,
    range_for,
    rescale,
)
from torchcaps.data.preprocessing import Preprocessing, arranged, convert, input_values
from torchcaps.data.readers import npz, table
from torchcaps.data.readers.files import suffix
from torchcaps.data.readers.single import FileReader
from torchcaps.data.readers.table.recording import Recording
from torchcaps.data.readers.table.sheet import Sheet, used_width
from torchcaps.data.readers.table.signal_rows import SignalRows
from torchcaps.data.remarks import gathering_remarks, remark
from torchcaps.data.summary import recording
from torchcaps.errors import TorchcapsError
from torchcaps.messages import notice

_COLUMNS = ("label_column", "split_column", "group_column")


class Item(NamedTuple):
    """One input.

    Attributes:
        values: Float32 of the preprocessing's shape.
        name: For the output: `cat.png`, `beats.csv, row 7`, `x.npy, index 0`, or in memory
            `index 3`, which counts all inputs so far.
        path: Its file; None if it came from memory.
        row: Its place in that file, if the file holds several: `row 7`, as a spreadsheet counts,
            or `index 0`.
    """

    values: torch.Tensor
    name: str
    path: Path | None = None
    row: str | None = None


class _Entry(NamedTuple):
    """An input that is not converted yet. `read` is told what to call it."""

    read: Callable[[str], tuple[np.ndarray, bool]]
    path: Path | None = None
    row: str | None = None


class Inputs:
    """The pictures, signals or volumes in some sources, converted one at a time as they are taken.

    A batch of arrays, in memory or in an NPY or NPZ file, is read as `load_data` reads it. With
    signals, a table is one recording if it has a column for each channel, and else has a signal
    in each row; a column of labels is left out. Once a file cannot be read, no more items come,
    and the error names all such files.

    Args:
        sources: A file, a folder, a PIL image, an array of one input or of a batch; or a list or
            an iterator of these.
        preprocessing: A run's.
        invert: As in `Preprocessing.__call__`.
        skip_damaged: Whether to go on without what cannot be read, with one warning at the end.
        class_names: The run's classes, which help to find the labels in a table without headings.
        options: The run's keywords of `load_data`. Only those about layout and columns are used.

    Attributes:
        total: How many items there are, for a progress bar; 0 if only reading will tell.
    """

    def __init__(
        self,
        sources: Any,
        preprocessing: Preprocessing,
        *,
        invert: bool = False,
        skip_damaged: bool = False,
        class_names: Sequence[str] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._settings, self._invert, self._skips = preprocessing, invert, skip_damaged
        self._dims, given = preprocessing.dims, options or {}
        self._last = given.get("channels_last")
        self._columns: dict[str, Any] = {name: given.get(name) for name in _COLUMNS}
        self._classes = None if class_names is None else tuple(class_names)
        self._read_file = FileReader(
            self._dims, preprocessing.shape, self._last, preprocessing.channel_names
        )
        if hasattr(sources, "__next__"):
            self._sources: Iterable[Any] = self._expanded(sources)
            self.total = 0
            return
        if not isinstance(sources, list | tuple) or _is_nested_numbers(sources):
            sources = [sources]
        self._sources = list(self._expanded(sources))
        counts = [self._count(source) for source in self._sources]
        self.total = sum(counts) if all(counts) else 0

    def __iter__(self) -> Iterator[Item]:
        # The remarks on all files are gathered in a context that the caller's code does not see.
        context, items = contextvars.copy_context(), self._items()
        try:
            while item := context.run(next, items, None):
                yield item
        finally:
            context.run(items.close)

    def _expanded(self, sources: Iterable[Any]) -> Iterator[Any]:
        for source in sources:
            if isinstance(source, str | os.PathLike):
                yield from find_inputs(source, self._dims)
            else:
                is_array = hasattr(source, "shape") or isinstance(source, list | tuple)
                yield as_array(source, "the input") if is_array else source

    def _count(self, source: Any) -> int:
        if isinstance(source, np.ndarray):
            return len(source) if _is_batch(source.shape, self._settings.shape) else 1
        may_be_several = self._dims == 1 or (
            isinstance(source, Path) and suffix(source) in (".npy", ".npz")
        )
        return 0 if may_be_several else 1

    def _items(self) -> Generator[Item]:
        causes: list[str] = []
        count = sound = 0
        with gathering_remarks(), recording() as summary:
            said = 0
            for entry in self._entries(causes):
                name = ", ".join(str(part) for part in entry[1:] if part) or index_name(count)
                count += 1
                try:
                    values = convert(self._settings, *entry.read(name), name, self._invert)
                except TorchcapsError as error:
                    if isinstance(error, MissingExtraError) or not (entry.path or self._skips):
                        raise
                    causes.append(str(error))
                    continue
                for line in summary.lines[said:]:
                    notice("%s", line)
                said = len(summary.lines)
                if self._skips or not causes:
                    sound += 1
                    yield Item(torch.from_numpy(as_unit(values)), name, entry.path, entry.row)
        if len(causes) == 1 and count <= 1:
            raise TorchcapsError(causes[0])
        if causes and self._skips and not sound:
            raise TorchcapsError(f"nothing can be read: {damage.listed(causes)}")
        if causes and not self._skips:
            raise damage.unreadable(causes, NOUNS[self._dims])
        if causes:
            damage.warn_skipped(causes, NOUNS[self._dims])

    def _entries(self, causes: list[str]) -> Iterator[_Entry]:
        for source in self._sources:
            if isinstance(source, Path):
                try:
                    yield from self._in_file(source)
                except TorchcapsError as error:
                    causes.append(str(error))
            elif isinstance(source, np.ndarray) and _is_batch(source.shape, self._settings.shape):
                where = "the array"
                limits.check_array(
                    where, source.shape, source.itemsize, streamed=True, dims=self._dims
                )
                yield from map(_Entry, self._rows(partial(array_chunks, source), where))
            else:
                yield _Entry(partial(self._in_memory, source))

    def _in_memory(self, given: Any, name: str) -> tuple[np.ndarray, bool]:
        shape = self._settings.shape
        if shape[0] == 1 and self._dims == 2 and getattr(given, "shape", None) == (3, *shape[1:]):
            remark("three planes are read as one colour image; pass three images as a list", name)
        # The layout of training's arrays says nothing of a picture's.
        return input_values(given, name, self._dims, shape, None if self._dims == 2 else self._last)

    def _in_file(self, path: Path) -> Iterator[_Entry]:
        ending = suffix(path)
        if ending in (".npy", ".npz"):
            is_one = ending == ".npy"
            arrays = (
                [npz.StoredArray(path, dims=self._dims)]
                if is_one
                else npz.to_predict(path, self._dims)
            )
            for array in arrays:
                yield from self._in_array(array, f"{array.key}, " if len(arrays) > 1 else "")
        elif (
            self._dims == 1 and (table.is_table(path) or ending == ".txt") and self._has_rows(path)
        ):
            yield from self._in_table(path)
        else:
            yield _Entry(lambda _: self._read_file(path), path)

    def _in_array(self, array: npz.StoredArray, prefix: str) -> Iterator[_Entry]:
        if _is_batch(shape := array.shape(), self._settings.shape):
            for index, read in enumerate(self._rows(array.chunks, array)):
                yield _Entry(read, array.path, prefix + index_name(index))
        else:
            limits.check_values(array, shape, self._dims)
            yield _Entry(partial(self._in_memory, array.whole()), array.path)

    def _rows(
        self, chunks: Callable[[], Iterator[np.ndarray]], where: object
    ) -> Iterator[Callable[[str], tuple[np.ndarray, bool]]]:
        """A batch's rows. Images share one scale, which the whole batch decides, as in training."""
        settings, scale = self._settings, None
        for chunk in chunks():
            check_numeric(chunk.dtype, where)
            batch = arranged(chunk, where, self._dims, settings.shape, self._last)
            if self._dims == 2:
                if scale is None:
                    seen = extremes(np.array([extremes(each, where) for each in chunks()]), where)
                    scale = range_for(seen, chunk.dtype, settings.pixel_range, where, alone=False)
                batch = rescale(batch, scale)
            yield from (partial(_ready, values, self._dims == 2) for values in batch)

    def _has_rows(self, path: Path) -> bool:
        """Whether a table has a signal in each row, and is not one recording."""
        channels, length = self._settings.shape
        try:
            found = Recording(path)
        except TorchcapsError:
            return True  # perhaps each signal fills one cell
        if found.is_wide:
            return channels == 1 or len(found.start) != channels
        if found.is_timed and len(found.channels) != channels * length:
            return False
        is_narrow = max(used_width(cells) for _, cells in found.start) < min(length, 16)
        return len(found.channels) > channels + 2 and not is_narrow

    def _in_table(self, path: Path) -> Iterator[_Entry]:
        known = partial(ReadOptions, shape=self._settings.shape, dims=1, class_names=self._classes)
        options = known(from_run=True, labelled=False, **self._columns)
        layout = table.layout_of(Sheet(path, options), options)
        if not isinstance(layout, SignalRows):
            raise TorchcapsError(f"{path} lists files; name those files, or their folder")
        layout.describe()
        length = self._settings.shape[1]
        for batch in layout.batches(None):
            signals = layout.values(batch)
            if signals.shape[2] == length + 1 and not layout.label_columns:
                remark(
                    f"rows have one value more than the model's {length}; remove any label", path
                )
            for number, signal in zip(batch, signals, strict=True):
                yield _Entry(partial(_ready, signal, False), path, f"row {number}")


def _ready(values: np.ndarray, is_scaled: bool, _: str) -> tuple[np.ndarray, bool]:
    return values, is_scaled


def _is_nested_numbers(values: Any) -> bool:
    """Whether a list is an array written out, and not a list of sources or of signals."""
    return len(values) > 0 and isinstance(values[0], int | float | np.number)


def _is_batch(shape: Shape, model: Shape) -> bool:
    """Whether an array's first axis counts inputs for a model that takes this shape."""
    channels, *size = model
    if len(shape) != len(model):
        is_flat = len(size) == len(shape) == 2 and shape[1] in (math.prod(size), math.prod(model))
        return len(shape) > len(model) or (is_flat and list(shape) != size)
    if len(size) != 2:
        return channels == 1 and shape[-1] > 1
    if channels in (shape[0], shape[-1]) or (shape[-1] <= 4 and list(shape[1:]) != size):
        return False
    # A grey model also takes a colour picture, and a colour model a grey or a transparent one.
    return shape[0] not in ((3,) if channels == 1 else (1, 2, 4))
