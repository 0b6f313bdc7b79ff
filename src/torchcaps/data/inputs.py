"""What `predict` is given, as a stream of a model's inputs."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from torchcaps.data import axes, damage, limits
from torchcaps.data.decoding import Decoder
from torchcaps.data.io.arrays import StoredArray
from torchcaps.data.io.finding import find_inputs
from torchcaps.data.io.formats import UnsupportedError
from torchcaps.data.io.objects import as_sample
from torchcaps.data.listing import suffix
from torchcaps.data.manifest import Manifest, Stack, index_name
from torchcaps.data.preprocessing import Preprocessing
from torchcaps.data.request import Request
from torchcaps.data.sources import npz, tables
from torchcaps.data.transforms.intensity import as_unit
from torchcaps.errors import TorchcapsError
from torchcaps.messages import notice, printable

_ARRAYS = (".npy", ".npz")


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


class Inputs:
    """The pictures, signals or volumes in some sources, converted as they are taken.

    They are decoded and converted as `load_data` does it. With signals, a table is one recording
    if it has a column for each channel, and else has a signal in each row; a column of labels is
    left out. Once a file cannot be read, no more items come, and the error names all such files.

    Args:
        sources: A file, a folder, a PIL image, an array of one input or of a batch; or a list or
            an iterator of these.
        preprocessing: A run's.
        invert: As in `Preprocessing.__call__`.
        class_names: The run's classes, which help to find the labels in a table without headings.
        **reading: Any of the `ReadingOptions`.

    Attributes:
        total: How many items there are, for a progress bar; 0 if only reading will tell.
    """

    def __init__(
        self,
        sources: Any,
        preprocessing: Preprocessing,
        *,
        invert: bool = False,
        class_names: Sequence[str] | None = None,
        **reading: Any,
    ) -> None:
        self._settings, self._invert = preprocessing, invert
        self._request = Request(
            dims=preprocessing.dims,
            shape=preprocessing.shape,
            class_names=None if class_names is None else tuple(class_names),
            from_run=True,
            labelled=False,
            **reading,
        )
        self._sources: Iterable[Any] = _expanded(sources, self._request)
        self._are_several = isinstance(sources, list | tuple) or hasattr(sources, "__next__")
        self.total = 0
        if not hasattr(sources, "__next__"):
            self._sources = list(self._sources)
            counts = list(map(self._count, self._sources))
            self.total = sum(counts) if all(counts) else 0

    def batches(self, size: int) -> Iterator[tuple[torch.Tensor, list[Item]]]:
        """So many at a time, stacked and as they are."""
        items = iter(self)
        while batch := list(islice(items, size)):
            yield torch.stack([item.values for item in batch]), batch

    def __iter__(self) -> Iterator[Item]:
        skips, decoder = bool(self._request.skip_damaged), Decoder(self._request)
        causes, said = list[str](), set[str]()
        seen, any_sound = 0, False

        def failed(error: TorchcapsError) -> None:
            if isinstance(error, UnsupportedError) or not (path or skips):
                raise error
            causes.append(str(error))

        for source in self._sources:
            path = source if isinstance(source, Path) else None
            try:
                for manifest in self._manifests(source, index_name(seen)):
                    for start, batch in decoder.converted(
                        manifest, self._settings, invert=self._invert, failed=failed
                    ):
                        for line in (*manifest.notes, *decoder.notes):
                            if line not in said:
                                said.add(line)
                                notice("%s", printable(line))
                        any_sound = True
                        if skips or not causes:
                            yield from _items(batch, start, manifest, path, seen)
                    seen += len(manifest)
            except TorchcapsError as error:
                failed(error)
                seen += 1
        decoder.caveats.warn()
        if causes and seen == 1:
            raise TorchcapsError(causes[0])
        damage.report(causes, self._request.noun, skips=skips, any_sound=any_sound or not skips)

    def _count(self, source: Any) -> int:
        if isinstance(source, Path):
            return 0 if self._request.dims == 1 or suffix(source) in _ARRAYS else 1
        return len(source) if self._is_batch(source) else 1

    def _is_batch(self, source: Any) -> bool:
        if not isinstance(source, np.ndarray) or (self._are_several and self._may_be_rgb(source)):
            return False
        return axes.is_batch(source.shape, self._settings.shape)

    def _may_be_rgb(self, given: Any) -> bool:
        """Whether a grey model is given three planes."""
        shape, is_grey = list(getattr(given, "shape", ())), self._settings.shape[0] == 1
        return is_grey and self._request.dims == 2 and len(shape) == 3 and shape[0] == 3 < shape[2]

    def _manifests(self, source: Any, name: str) -> list[Manifest]:
        """The inputs in one source, without labels. Several in an array or a table are a stack."""
        dims = self._request.dims
        if self._is_batch(source):
            limits.check_array("the array", source.shape, source.itemsize, streamed=True, dims=dims)
            return [Manifest(title="the array", inputs=Stack.of(source))]
        if not isinstance(source, Path):
            return [self._of_one(source, name)]
        if suffix(source) in _ARRAYS:
            arrays = npz.arrays_to_predict(source, dims)
            return [self._of_array(each, is_keyed=len(arrays) > 1) for each in arrays]
        is_table = dims == 1 and (tables.is_table(source) or suffix(source) == ".txt")
        rows = tables.read_unlabelled(source, self._request) if is_table else None
        return [Manifest(title=str(source), inputs=[source]) if rows is None else rows]

    def _of_array(self, array: StoredArray, *, is_keyed: bool) -> Manifest:
        if not axes.is_batch(array.shape(), self._settings.shape):
            return self._of_one(array.as_one(), str(array))
        key = f"{array.key}, " if is_keyed else ""
        return Manifest(title=str(array), inputs=array.stack(), name=lambda i: key + index_name(i))

    def _of_one(self, given: Any, name: str) -> Manifest:
        if self._may_be_rgb(given):
            raise TorchcapsError(
                f"{name}: the shape {given.shape} could be one colour image or three grey ones; "
                "pass one as x[None], or three as x[:, None]"
            )
        request = self._request
        if request.dims == 2 and request.channels_last is not None:
            request = replace(request, channels_last=None)  # training's says nothing of a picture's
        return Manifest(title=name, inputs=[as_sample(given, name, request)])


def _expanded(sources: Any, request: Request) -> Iterator[Any]:
    """Each file, array or picture, from one of them, a folder, a list or an iterator."""
    is_list = isinstance(sources, list | tuple)
    if is_list and sources and isinstance(sources[0], int | float | np.number):
        is_list = False  # an array written out
    for source in sources if is_list or hasattr(sources, "__next__") else [sources]:
        if isinstance(source, str | os.PathLike):
            yield from find_inputs(source, request.dims, request.pattern)
        else:
            is_array = hasattr(source, "shape") or isinstance(source, list | tuple)
            yield axes.as_array(source, "the input") if is_array else source


def _items(
    batch: np.ndarray, start: int, manifest: Manifest, path: Path | None, earlier: int
) -> Iterator[Item]:
    """A manifest's cases from `start` on. So many `earlier` inputs came before the manifest."""
    for index, values in enumerate(as_unit(batch), start):
        row = manifest.name(index) if path and isinstance(manifest.inputs, Stack) else None
        name = f"{path}, {row}" if row else str(path or index_name(earlier + index))
        yield Item(torch.from_numpy(values), name, path, row)
