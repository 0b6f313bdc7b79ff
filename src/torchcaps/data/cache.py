"""Converted images, held in memory or, when they are many, in a cache file."""

import hashlib
import math
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import PIL
from filelock import FileLock

from torchcaps.data.parts import ArraySplit, RawSplit
from torchcaps.data.pixels import as_unit
from torchcaps.data.preprocessing import Preprocessing
from torchcaps.data.remarks import gathering_remarks
from torchcaps.data.spool import Spool, cache_folder, memory_limit, writing_cache
from torchcaps.errors import TorchcapsError
from torchcaps.files import replacing
from torchcaps.messages import notice, reading
from torchcaps.progress import ProgressBar

_CACHE_VERSION = 2  # raise it whenever the same files would be converted differently
_BYTES, _FLOATS = np.dtype(np.uint8), np.dtype(np.float32)


class _NeedsFloatsError(Exception):
    """An image turned up that bytes cannot hold."""


def store(part: RawSplit, settings: Preprocessing) -> np.ndarray | Spool:
    """Convert a part's images, as bytes unless that would lose precision."""
    is_large = _size(part, settings, _FLOATS) > memory_limit()
    path = _cache_path(part, settings) if part.files and is_large else None
    if path and (cached := _open_cached(path, part, settings)):
        return cached
    with gathering_remarks():
        try:
            return _store_as(_BYTES, part, settings, path)
        except _NeedsFloatsError:
            return _store_as(_FLOATS, part, settings, path)


def _size(part: RawSplit, settings: Preprocessing, dtype: np.dtype) -> int:
    return len(part) * math.prod(settings.shape) * dtype.itemsize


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
) -> np.ndarray | Spool:
    size, convert = _size(part, settings, dtype), partial(_convert, dtype, part, settings)
    if size <= memory_limit():
        images = np.empty((len(part), *settings.shape), dtype)
        convert(lambda at, batch: np.copyto(images[at:][: len(batch)], batch))
        return images
    with writing_cache("converted") as folder, ExitStack() as lock:
        if path:
            source = path.name.partition("-")[0]
            lock.enter_context(FileLock(folder / f"{source}.lock"))
            if cached := _open_cached(path, part, settings):  # another process made it
                return cached
            for outdated in folder.glob(f"*{source}-*"):  # and what a killed process left
                shutil.rmtree(outdated) if outdated.is_dir() else outdated.unlink()
        if size > (free := shutil.disk_usage(folder).free):
            raise OSError(f"{part.title} needs {size / 1e9:.1f} GB and {free / 1e9:.1f} GB is free")
        if path is None:  # nothing would tell a later run whether these images are the same
            spool = Spool()
            convert(lambda _, batch: spool.extend(batch))
        else:
            final = path.with_suffix(f".{dtype}")
            with replacing(final) as temporary, temporary.open("wb") as file:
                convert(lambda _, batch: file.write(batch.tobytes()))
                if _cache_path(part, settings) != path:
                    raise TorchcapsError(f"{part.title} changed while it was being read")
            spool = Spool(final.open("rb")).declare(len(part), settings.shape, dtype)
    notice("%s is read from a cache of %.0f MB in %s.", part.title, size / 1e6, folder)
    return spool


def _open_cached(path: Path, part: RawSplit, settings: Preprocessing) -> Spool | None:
    for dtype in (_BYTES, _FLOATS):
        file = path.with_suffix(f".{dtype}")
        with suppress(OSError):
            if file.stat().st_size == _size(part, settings, dtype):
                return Spool(file.open("rb")).declare(len(part), settings.shape, dtype)
    return None


def _cache_path(part: RawSplit, settings: Preprocessing) -> Path:
    """A name in two halves: what is converted and how, then the state of its files."""
    options = part.options if isinstance(part, ArraySplit) else None
    layout = options and (options.channels_last, options.label_column)
    is_light = settings.fit == "content" and settings.background == "light"
    what = (str(Path(part.title).absolute()), replace(settings, background=None), is_light)
    state = hashlib.sha256(ascii((_CACHE_VERSION, PIL.__version__, layout)).encode())
    for file in part.files:
        with reading(file):
            stat = file.stat()
        # Tools that restore the time of modification cannot restore the time of change.
        marks = (str(file.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        state.update(ascii(marks).encode())
    source = hashlib.sha256(ascii(what).encode())
    return cache_folder() / "converted" / f"{source.hexdigest()[:20]}-{state.hexdigest()[:20]}"
