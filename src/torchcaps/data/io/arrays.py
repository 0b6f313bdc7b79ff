"""NumPy's `.npy` files and the members of `.npz` files, streamed and never unpickled."""

import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from torchcaps.data import limits
from torchcaps.data.io.formats import register_format
from torchcaps.data.io.objects import as_sample
from torchcaps.data.io.streams import stream_chunks
from torchcaps.data.listing import suffix
from torchcaps.data.manifest import Stack, array_chunks
from torchcaps.data.request import Request
from torchcaps.data.sample import Sample, Shape
from torchcaps.errors import TorchcapsError
from torchcaps.messages import reading


@dataclass(frozen=True)
class StoredArray:
    """An `.npy` file, or a member of an `.npz` file, of inputs with so many `dims`."""

    path: Path
    member: str | None = None
    dims: int = 2

    @property
    def key(self) -> str:
        return Path(self.member or self.path).stem

    def __str__(self) -> str:
        return f"{self.path} ({self.key})" if self.member else str(self.path)

    @contextmanager
    def _opened(self, *, streamed: bool) -> Iterator[tuple[IO[bytes], Shape, bool, np.dtype]]:
        """The file at its data, with the shape, whether it is column-major, and the type."""
        with reading(self), ExitStack() as stack:
            room = self.path.stat().st_size
            if self.member is None:
                file: IO[bytes] = stack.enter_context(self.path.open("rb"))
            else:
                archive = stack.enter_context(zipfile.ZipFile(self.path))
                file = stack.enter_context(archive.open(self.member))
                room = min(archive.getinfo(self.member).file_size, room * limits.DEFLATE_RATIO)
            is_first = npy.read_magic(file) == (1, 0)
            header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, column_major, dtype = header(file)
            self._check(shape, dtype, room, streamed=streamed and not column_major)
            yield file, shape, column_major, dtype

    def _check(self, shape: Shape, dtype: np.dtype, room: int, *, streamed: bool) -> None:
        if dtype.hasobject:
            raise TorchcapsError(
                f"{self} holds pickled Python objects, which are never loaded. Save it as numbers "
                "or text: labels with .astype(str), and images of mixed sizes as picture files."
            )
        if dtype.kind not in "buifUS" or not dtype.itemsize:
            raise TorchcapsError(f"{self} holds neither real numbers nor text, but {dtype}")
        size = limits.check_array(self, shape, dtype.itemsize, streamed=streamed, dims=self.dims)
        if size > room:
            raise TorchcapsError(f"{self} is cut short: it declares {size:,} bytes of data")

    def shape(self) -> Shape:
        """As the header declares it."""
        with self._opened(streamed=True) as (_, shape, _, _):
            return shape

    def whole(self) -> np.ndarray:
        with self._opened(streamed=False) as (file, *_):
            file.seek(0)
            return npy.read_array(file, allow_pickle=False)

    def stack(self) -> Stack:
        return Stack(self.shape()[0], self._chunks, files=[self.path])

    def _chunks(self) -> Iterator[np.ndarray]:
        # `np.load` would hold a member of an archive whole.
        with self._opened(streamed=True) as (file, shape, column_major, dtype):
            if column_major:
                yield from array_chunks(self.whole())
            else:
                yield from stream_chunks(file, shape, dtype, self)

    def as_one(self) -> np.ndarray:
        """All of the array, if it is within the limit of one input."""
        limits.check_values(self, self.shape(), self.dims)
        return self.whole()


def stored_arrays(path: Path, dims: int) -> list[StoredArray]:
    """The one array of an `.npy` file, or all of an `.npz` file."""
    if suffix(path) == ".npy":
        return [StoredArray(path, None, dims)]
    with reading(path), zipfile.ZipFile(path) as archive:
        return [StoredArray(path, name, dims) for name in archive.namelist()]


@register_format(dims=1, suffixes=[".npy"], size=lambda path: StoredArray(path, dims=1).shape())
@register_format(dims=3, suffixes=[".npy"], size=lambda path: StoredArray(path, dims=3).shape())
def read_npy(path: Path, request: Request) -> Sample:
    """One signal or volume."""
    return as_sample(StoredArray(path, dims=request.dims).as_one(), str(path), request)
