"""Converted images, held in memory or, when they are many, in a cache file."""

import hashlib
import json
import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import PIL
from filelock import FileLock

from torchcaps.data.decoding import Decoder
from torchcaps.data.listing import Listing
from torchcaps.data.manifest import Manifest, Stack
from torchcaps.data.preprocessing import Preprocessing
from torchcaps.data.request import Request
from torchcaps.data.sample import Sample
from torchcaps.data.spool import Spool, cache_folder, mark_used, memory_limit, prune, writing_cache
from torchcaps.data.transforms.intensity import as_unit
from torchcaps.data_options import ReadingOptions
from torchcaps.errors import TorchcapsError
from torchcaps.files import replacing
from torchcaps.messages import notice, reading
from torchcaps.progress import ProgressBar

_CACHE_VERSION = 5  # raise it whenever the same files would be converted differently
_in_use: set[Path] = set()  # by this process, so that no split of a large set evicts another
_BYTES, _FLOATS = np.dtype(np.uint8), np.dtype(np.float32)


class _NeedsFloatsError(Exception):
    """An image turned up that bytes cannot hold."""


class PatientDecoder(Decoder):
    """Also lists the patient of each sample that it reads."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.patients: list[str] = []

    def sample(self, given: Path | Sample) -> Sample:
        sample = super().sample(given)
        self.patients.append((sample.patient or "").strip())
        return sample


@dataclass(frozen=True)
class Store:
    """Converts the cases of a manifest, as bytes unless that would lose precision.

    Attributes:
        patients: Once the cases are converted, each one's, if any file states its patient.
    """

    manifest: Manifest
    settings: Preprocessing
    decoder: PatientDecoder
    patients: list[str] = field(default_factory=list)

    def reader(self) -> Callable[[np.ndarray], np.ndarray]:
        """Converts all cases, and returns a function that gives them by row."""
        if (array := self._only_to_scale()) is not None:
            return lambda rows: self.settings.standardise.scaled(array[rows])
        is_large = self._size(_FLOATS) > memory_limit()
        path = self._cache_path() if is_large and self.manifest.files else None
        if path and (cached := self._open_cached(path)):
            return cached.__getitem__
        try:
            return self._stored_as(_BYTES, path).__getitem__
        except _NeedsFloatsError:
            return self._stored_as(_FLOATS, path).__getitem__

    def _only_to_scale(self) -> np.ndarray | None:
        """An estimator's array, which is scaled a batch at a time to spare a copy of it."""
        stack = self.manifest.inputs
        if self.settings.clip or not isinstance(stack, Stack) or stack.array is None:
            return None
        fits = stack.array.shape[1:] == self.settings.shape
        fits = fits and self.decoder.request.channels_last is False
        return stack.array if fits and all(np.isfinite(c).all() for c in stack.chunks()) else None

    def _size(self, dtype: np.dtype) -> int:
        return len(self.manifest) * math.prod(self.settings.shape) * dtype.itemsize

    def _batches(self, dtype: np.dtype) -> Iterator[tuple[int, np.ndarray]]:
        """Each batch, after the index of its first case."""
        manifest, end = self.manifest, 0
        self.decoder.patients.clear()
        with ProgressBar(f"Reading {manifest.title}", len(manifest)) as bar:
            for start, batch in self.decoder.converted(manifest, self.settings):
                if dtype == np.uint8 and batch.dtype != np.uint8:
                    raise _NeedsFloatsError
                if (end := start + len(batch)) <= len(manifest):
                    yield start, batch if batch.dtype == dtype else as_unit(batch)
                bar.advance(len(batch))
        if end != len(manifest):
            raise TorchcapsError(f"{manifest.title} changed while it was being read")
        self.patients[:] = self.decoder.patients if any(self.decoder.patients) else []

    def _stored_as(self, dtype: np.dtype, path: Path | None) -> np.ndarray | Spool:
        size, title = self._size(dtype), self.manifest.title
        if size <= memory_limit():
            inputs = np.empty((len(self.manifest), *self.settings.shape), dtype)
            for start, batch in self._batches(dtype):
                inputs[start : start + len(batch)] = batch
            return inputs
        with writing_cache("converted") as folder, ExitStack() as lock:
            if path:
                source = path.name.partition("-")[0]
                lock.enter_context(FileLock(folder / f"{source}.lock"))
                if cached := self._open_cached(path):  # another process made it
                    return cached
                for outdated in folder.glob(f"*{source}-*"):  # and what a killed process left
                    shutil.rmtree(outdated) if outdated.is_dir() else outdated.unlink()
            if size > (free := shutil.disk_usage(folder).free):
                raise OSError(f"{title} needs {size / 1e9:.1f} GB and {free / 1e9:.1f} GB is free")
            spool = self._written(dtype, path)
            prune([*folder.glob(f"*.{_BYTES}"), *folder.glob(f"*.{_FLOATS}")], keep=_in_use)
        notice("%s is read from a cache of %.0f MB in %s.", title, size / 1e6, folder)
        return spool

    def _written(self, dtype: np.dtype, path: Path | None) -> Spool:
        if path is None:  # nothing would tell a later run whether these inputs are the same
            spool = Spool()
            for _, batch in self._batches(dtype):
                spool.extend(batch)
            return spool
        final = path.with_suffix(f".{dtype}")
        with replacing(final) as temporary, temporary.open("wb") as file:
            file.writelines(batch.tobytes() for _, batch in self._batches(dtype))
            if self.patients:  # after the inputs, so that neither outlasts the other
                file.write(json.dumps(self.patients).encode())
            if self._cache_path() != path:
                raise TorchcapsError(f"{self.manifest.title} changed while it was being read")
        return self._opened(final, dtype)

    def _opened(self, file: Path, dtype: np.dtype) -> Spool:
        mark_used(file)
        _in_use.add(file)
        return Spool(file.open("rb")).declare(len(self.manifest), self.settings.shape, dtype)

    def _open_cached(self, path: Path) -> Spool | None:
        for dtype in (_BYTES, _FLOATS):
            file = path.with_suffix(f".{dtype}")
            with suppress(OSError, ValueError), file.open("rb") as stored:
                if file.stat().st_size >= stored.seek(self._size(dtype)):
                    self.patients[:] = json.loads(stored.read() or "[]")
                    return self._opened(file, dtype)
        return None

    def _cache_path(self) -> Path:
        """A name in two halves: what is converted and how, then the state of its files."""
        what = str(Path(self.manifest.title).absolute()), self.settings.steps()
        options = [getattr(self.decoder.request, name) for name in ReadingOptions.names()]
        state = hashlib.sha256(ascii((_CACHE_VERSION, PIL.__version__, options)).encode())
        for file in (file for path in self.manifest.files for file in Listing(path).files):
            with reading(file):
                stat = file.stat()
            # Tools that restore the time of modification cannot restore the time of change.
            marks = (str(file.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            state.update(ascii(marks).encode())
        source = hashlib.sha256(ascii(what).encode())
        return cache_folder() / "converted" / f"{source.hexdigest()[:20]}-{state.hexdigest()[:20]}"
