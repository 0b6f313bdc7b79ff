"""Raw arrays from a source that is slow to read, or can be read only once."""

import math
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from torchcaps.data.storage import memory_limit, writing_cache


class Spool:
    """A list of arrays that continues in a nameless file once it outgrows memory."""

    def __init__(self) -> None:
        self._held: list[np.ndarray | int] = []  # an array, or its offset in the file
        self._kinds: list[tuple[tuple[int, ...], np.dtype]] = []
        self._distinct_kinds: dict[Any, Any] = {}
        self._room = memory_limit() / 4  # the converted images need their share too
        self._file: IO[bytes] | None = None

    def append(self, array: np.ndarray) -> None:
        """Keep a copy of an array."""
        kind = (array.shape, array.dtype)
        self._kinds.append(self._distinct_kinds.setdefault(kind, kind))
        self._room -= array.nbytes
        if self._room >= 0:
            self._held.append(array.copy())
            return
        with writing_cache("converted") as folder:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._held.append(self._file.seek(0, 2))
            self._file.write(array.tobytes())
            self._file.flush()

    def shape(self, index: int) -> tuple[int, ...]:
        """An array's shape, without reading it."""
        return self._kinds[index][0]

    def __getitem__(self, index: int) -> np.ndarray:
        held, (shape, dtype) = self._held[index], self._kinds[index]
        if isinstance(held, np.ndarray):
            return held
        assert self._file is not None
        self._file.seek(held)
        data = self._file.read(math.prod(shape) * dtype.itemsize)
        return np.frombuffer(data, dtype).reshape(shape)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self._held)))
