"""Arrays that wait on disk, and the cache folder in which they do."""

import bisect
import io
import math
import os
import tempfile
import threading
import weakref
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

import numpy as np
import pooch

from torchcaps.errors import TorchcapsError

_DEFAULT_MEMORY_MB = 256
_DEFAULT_CACHE_MB = 10_240


def cache_folder() -> Path:
    """Where downloads and converted sets are kept."""
    return Path(os.environ.get("TORCHCAPS_CACHE") or pooch.os_cache("torchcaps")).expanduser()


def memory_limit() -> float:
    """The most bytes of one split that are held in memory."""
    return _megabytes("TORCHCAPS_DATA_MEMORY_MB", _DEFAULT_MEMORY_MB)


def cache_limit() -> float:
    """The most bytes of features, and of converted sets, that are kept between trainings."""
    return _megabytes("TORCHCAPS_CACHE_MB", _DEFAULT_CACHE_MB)


def _megabytes(variable: str, default: int) -> int:
    setting = os.environ.get(variable) or str(default)
    if not setting.isdecimal():
        raise TorchcapsError(f"{variable} must be a whole number, not {setting!r}")
    return int(setting) * 2**20


def mark_used(path: Path) -> None:
    with suppress(OSError):  # The cache may be read-only.
        os.utime(path)


def prune(files: Iterable[Path], keep: Container[Path]) -> None:
    """Deletes the least recently used files beyond the limit."""
    found = {}
    for path in files:
        with suppress(OSError):  # Other processes prune too.
            found[path] = path.stat()
    excess = sum(status.st_size for status in found.values()) - cache_limit()
    for path in sorted(found, key=lambda path: found[path].st_mtime):
        if excess > 0 and path not in keep:
            with suppress(OSError):
                path.unlink()
                excess -= found[path].st_size


@contextmanager
def writing_cache(inner: str) -> Iterator[Path]:
    """Yield a folder of the cache, and explain any failure to write there."""
    folder = cache_folder() / inner
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    except OSError as error:
        raise TorchcapsError(
            f"cannot write to {folder}: {error.strerror or error}. "
            "Set TORCHCAPS_CACHE to use another folder."
        ) from error


class Spool:
    """A list of arrays in a given file, or in memory until they outgrow it and move to one.

    They are read, not mapped: every page of a mapping that an epoch touches would count as
    resident memory, while the system's page cache serves reads about as fast.
    """

    def __init__(self, file: IO[bytes] | None = None) -> None:
        self._file, self._lock = file or io.BytesIO(), threading.Lock()
        weakref.finalize(self, self._file.close)
        self._count = self._size = 0
        # For each run of like arrays: its first index, its offset, their shape and their type.
        self._runs: list[tuple[int, int, tuple[int, ...], np.dtype]] = []

    def declare(self, count: int, shape: tuple[int, ...], dtype: np.dtype) -> "Spool":
        """Say which arrays come next in the file."""
        if not self._runs or self._runs[-1][2:] != (shape, dtype):
            self._runs.append((self._count, self._size, shape, dtype))
        self._count += count
        self._size += count * math.prod(shape) * dtype.itemsize
        return self

    def append(self, array: np.ndarray) -> None:
        self.extend(array[None])

    def extend(self, batch: np.ndarray) -> None:
        """Keep a copy of each row of an array."""
        self.declare(len(batch), batch.shape[1:], batch.dtype)
        outgrown = self._size > memory_limit() / 4  # a spool is never all that is held
        with writing_cache("converted") if outgrown else nullcontext() as folder:
            if outgrown and isinstance(held := self._file, io.BytesIO):
                self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
                with held:
                    self._file.write(held.getvalue())
            self._file.write(batch.tobytes())
            self._file.flush()

    def _run(self, index: int) -> tuple[int, int, tuple[int, ...], np.dtype]:
        return self._runs[bisect.bisect(self._runs, index, key=lambda run: run[0]) - 1]

    def shape(self, index: int) -> tuple[int, ...]:
        return self._run(index)[2]

    def __getitem__(self, index: int | np.ndarray) -> np.ndarray:
        """One array, or some of one run, stacked."""
        rows = np.ravel(index).tolist()
        first, offset, shape, dtype = self._run(max(rows, default=0))
        size = math.prod(shape) * dtype.itemsize
        data = b"".join([self._read(size, offset + (row - first) * size) for row in rows])
        if len(data) != size * len(rows):
            raise TorchcapsError(f"the cache file {self._file.name} was cut short while in use")
        return np.frombuffer(data, dtype).reshape(np.shape(index) + shape)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(self._count))

    def _read(self, size: int, offset: int) -> bytes:
        if hasattr(os, "pread") and not isinstance(self._file, io.BytesIO):
            return os.pread(self._file.fileno(), size, offset)  # forked workers share a position
        with self._lock:
            self._file.seek(offset)
            data = self._file.read(size)
            self._file.seek(0, io.SEEK_END)
            return data
