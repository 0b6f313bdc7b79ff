"""Converted images, held in memory or, when they are many, in a cache file."""

import hashlib
import math
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import PIL
import pooch
from filelock import FileLock

from torchcaps.data.parts import ArraySplit, RawSplit
from torchcaps.data.pixels import Shape, as_unit
from torchcaps.data.preprocessing import Preprocessing
from torchcaps.errors import TorchcapsError
from torchcaps.messages import notice, reading
from torchcaps.progress import ProgressBar

_CACHE_VERSION = 1  # raise it whenever the same files would be converted differently
_DEFAULT_MEMORY_MB = 256


def cache_folder() -> Path:
    """Where downloads and converted sets are kept."""
    return Path(os.environ.get("TORCHCAPS_CACHE") or pooch.os_cache("torchcaps")).expanduser()


def memory_limit() -> float:
    """The most bytes of one split that are held in memory."""
    setting = os.environ.get("TORCHCAPS_DATA_MEMORY_MB") or str(_DEFAULT_MEMORY_MB)
    if not setting.isdecimal():
        raise TorchcapsError(f"TORCHCAPS_DATA_MEMORY_MB must be a whole number, not {setting!r}")
    return int(setting) * 2**20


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


class FileImages:
    """Images in a file, indexed like an array.

    They are read, not mapped: every page of a mapping that an epoch touches would count as
    resident memory, while the system's page cache serves reads about as fast.
    """

    def __init__(self, file: IO[bytes], shape: Shape, dtype: np.dtype) -> None:
        self._file, self._shape, self.dtype = file, shape, dtype
        self._lock = threading.Lock()
        weakref.finalize(self, file.close)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        size = math.prod(self._shape) * self.dtype.itemsize
        data = b"".join([self._read(size, index * size) for index in indices.tolist()])
        if len(data) != size * len(indices):
            raise TorchcapsError(f"the cache file {self._file.name} was cut short while in use")
        return np.frombuffer(data, self.dtype).reshape(len(indices), *self._shape)

    def _read(self, size: int, offset: int) -> bytes:
        if hasattr(os, "pread"):  # safe in forked workers too, which share the file's position
            return os.pread(self._file.fileno(), size, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)


class _NeedsFloatsError(Exception):
    """An image turned up that bytes cannot hold."""


def store(part: RawSplit, settings: Preprocessing) -> np.ndarray | FileImages:
    """Convert a part's images, as bytes unless that would lose precision."""
    path = _cache_path(part, settings) if part.files and _is_large(part, settings, 4) else None
    for dtype in (np.dtype(np.uint8), np.dtype(np.float32)):
        if path and (cached := _open_cached(path, part, settings, dtype)):
            return cached
    try:
        return _store_as(np.dtype(np.uint8), part, settings, path)
    except _NeedsFloatsError:
        return _store_as(np.dtype(np.float32), part, settings, path)


def _size(part: RawSplit, settings: Preprocessing, itemsize: int) -> int:
    return len(part) * math.prod(settings.shape) * itemsize


def _is_large(part: RawSplit, settings: Preprocessing, itemsize: int) -> bool:
    return _size(part, settings, itemsize) > memory_limit()


def _convert(
    dtype: np.dtype,
    part: RawSplit,
    settings: Preprocessing,
    put: Callable[[int, np.ndarray], object],
) -> None:
    start = 0
    with ProgressBar(f"Reading {part.title}", len(part)) as bar:
        for batch in part.converted(settings):
            if dtype == np.uint8 and batch.dtype != np.uint8:
                raise _NeedsFloatsError
            if start + len(batch) <= len(part):
                put(start, batch if batch.dtype == dtype else as_unit(batch))
            start += len(batch)
            bar.advance(len(batch))
    if start != len(part):
        raise TorchcapsError(f"{part.title} changed while it was being read")


def _store_as(
    dtype: np.dtype, part: RawSplit, settings: Preprocessing, path: Path | None
) -> np.ndarray | FileImages:
    if not _is_large(part, settings, dtype.itemsize):
        images = np.empty((len(part), *settings.shape), dtype)
        _convert(
            dtype, part, settings, lambda at, batch: np.copyto(images[at:][: len(batch)], batch)
        )
        return images

    def write(file: IO[bytes]) -> None:
        size, free = _size(part, settings, dtype.itemsize), shutil.disk_usage(folder).free
        if size > free:
            raise OSError(f"{part.title} needs {size / 1e9:.1f} GB and {free / 1e9:.1f} GB is free")
        _convert(dtype, part, settings, lambda _, batch: file.write(batch.tobytes()))
        file.flush()
        notice("%s is read from a cache of %.0f MB in %s.", part.title, size / 1e6, folder)

    with writing_cache("converted") as folder:
        if path is None:  # nothing would tell a later run whether these images are the same
            with tempfile.TemporaryFile(dir=folder) as nameless:
                write(nameless)
                return FileImages(os.fdopen(os.dup(nameless.fileno()), "rb"), settings.shape, dtype)
        source = path.name.partition("-")[0]
        with FileLock(folder / f"{source}.lock"):
            if cached := _open_cached(path, part, settings, dtype):  # another process made it
                return cached
            for outdated in folder.glob(f"{source}-*"):
                outdated.unlink()
            partial = path.with_suffix(".partial")
            try:
                with partial.open("wb") as file:
                    write(file)
                    os.fsync(file.fileno())
                if _cache_path(part, settings) != path:
                    raise TorchcapsError(f"{part.title} changed while it was being read")
                final = partial.replace(path.with_suffix(f".{dtype}"))
            finally:
                partial.unlink(missing_ok=True)
            return FileImages(final.open("rb"), settings.shape, dtype)


def _open_cached(
    path: Path, part: RawSplit, settings: Preprocessing, dtype: np.dtype
) -> FileImages | None:
    path = path.with_suffix(f".{dtype}")
    try:
        if path.stat().st_size == _size(part, settings, dtype.itemsize):
            return FileImages(path.open("rb"), settings.shape, dtype)
    except OSError:
        pass
    return None


def _cache_path(part: RawSplit, settings: Preprocessing) -> Path:
    """A name in two halves: what is converted and how, then the state of its files."""
    hints = part.hints if isinstance(part, ArraySplit) else None
    layout = hints and (hints.channels_last, hints.label_column)
    what = (str(Path(part.title).absolute()), settings.shape, settings.fit, settings.pixel_range)
    state = hashlib.sha256(ascii((_CACHE_VERSION, PIL.__version__, layout)).encode())
    for file in part.files:
        with reading(file):
            stat = file.stat()
        # Tools that restore the time of modification cannot restore the time of change.
        marks = (str(file.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        state.update(ascii(marks).encode())
    source = hashlib.sha256(ascii(what).encode())
    return cache_folder() / "converted" / f"{source.hexdigest()[:20]}-{state.hexdigest()[:20]}"
