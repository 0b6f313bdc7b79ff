"""What `predict` is given, as manifests without labels."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from torchcaps.data import axes, limits
from torchcaps.data.io.arrays import StoredArray
from torchcaps.data.io.finding import find_inputs
from torchcaps.data.io.objects import as_sample
from torchcaps.data.listing import suffix
from torchcaps.data.manifest import Manifest, Stack, index_name
from torchcaps.data.request import Request
from torchcaps.data.sample import Sample
from torchcaps.data.sources import npz, tables

_AMBIGUOUS = "three planes are read as one colour image; pass three images as a list"


def expanded(sources: Any, dims: int) -> Iterator[Any]:
    """Each file, array or picture, from one of them, a folder, a list or an iterator."""
    is_list = isinstance(sources, list | tuple) and not _is_nested_numbers(sources)
    each: Iterable[Any] = sources if is_list or hasattr(sources, "__next__") else [sources]
    for source in each:
        if isinstance(source, str | os.PathLike):
            yield from find_inputs(source, dims)
        else:
            is_array = hasattr(source, "shape") or isinstance(source, list | tuple)
            yield axes.as_array(source, "the input") if is_array else source


def _is_nested_numbers(values: Any) -> bool:
    """Whether a list is an array written out, and not a list of sources or of signals."""
    return len(values) > 0 and isinstance(values[0], int | float | np.number)


def count_in(source: Any, request: Request) -> int:
    """How many inputs one of the `expanded` sources holds; 0 if only reading will tell."""
    if isinstance(source, np.ndarray):
        return len(source) if axes.is_batch(source.shape, request.shape or ()) else 1
    is_open = isinstance(source, Path) and (request.dims == 1 or suffix(source) in (".npy", ".npz"))
    return 0 if is_open else 1


def manifests_of(source: Any, name: str, request: Request) -> list[Manifest]:
    """The inputs in one of the `expanded` sources. Several in one array or table are a `Stack`."""
    if isinstance(source, Path):
        if suffix(source) in (".npy", ".npz"):
            arrays, notes = npz.arrays_to_predict(source, request.dims)
            found = [_of_array(each, len(arrays) > 1, request) for each in arrays]
            return [replace(each, notes=notes) for each in found]
        is_table = request.dims == 1 and (tables.is_table(source) or suffix(source) == ".txt")
        rows = tables.read_unlabelled(source, request) if is_table else None
        return [Manifest(title=str(source), inputs=[source]) if rows is None else rows]
    if isinstance(source, np.ndarray) and axes.is_batch(source.shape, request.shape or ()):
        where = "the array"
        limits.check_array(where, source.shape, source.itemsize, streamed=True, dims=request.dims)
        return [Manifest(title=where, inputs=Stack.of(source))]
    return [Manifest(title=name, inputs=[_one(source, name, request)])]


def _of_array(array: StoredArray, is_keyed: bool, request: Request) -> Manifest:
    if not axes.is_batch(shape := array.shape(), request.shape or ()):
        limits.check_values(array, shape, request.dims)
        return Manifest(title=str(array), inputs=[_one(array.whole(), str(array), request)])
    prefix = f"{array.key}, " if is_keyed else ""
    return Manifest(title=str(array), inputs=array.stack(), name=lambda i: prefix + index_name(i))


def _one(given: Any, name: str, request: Request) -> Sample:
    if request.dims != 2:
        return as_sample(given, name, request)
    # The layout of training's arrays says nothing of a picture's.
    sample = as_sample(given, name, replace(request, channels_last=None))
    channels, *size = request.shape or ()
    is_open = channels == 1 and getattr(given, "shape", None) == (3, *size)
    return sample.with_caveat(_AMBIGUOUS) if is_open else sample
