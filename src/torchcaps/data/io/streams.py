"""Reading a file's bytes, and an array that fills it."""

import gzip
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

import numpy as np

from torchcaps.data.manifest import rows_per_chunk
from torchcaps.errors import TorchcapsError
from torchcaps.messages import reading


@contextmanager
def unpacked(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, through gzip if its first bytes say so: browsers unpack without renaming."""
    with reading(path), path.open("rb") as file:
        if file.peek(2)[:2] == b"\x1f\x8b":
            with gzip.open(file) as inner:
                yield cast(IO[bytes], inner)
        else:
            yield file


def stream_chunks(
    file: IO[bytes], shape: Sequence[int], dtype: np.dtype, where: object
) -> Iterator[np.ndarray]:
    """The array that fills the rest of a file, some rows at a time."""
    step, row_bytes = rows_per_chunk(shape[1:]), math.prod(shape[1:]) * dtype.itemsize
    for start in range(0, shape[0], step):
        count = min(step, shape[0] - start)
        data = file.read(count * row_bytes)
        if len(data) < count * row_bytes:
            whole = start + len(data) // row_bytes
            raise TorchcapsError(f"{where} is cut short: it holds {whole:,} of {shape[0]:,} rows")
        yield np.frombuffer(data, dtype).reshape(count, *shape[1:])
    if file.read(1):  # reaching the end also makes gzip and zip verify their checksums
        raise TorchcapsError(f"{where} has more data than the {shape[0]:,} rows that it declares")
