"""affNIST's MATLAB files: a struct `affNISTdata` with `image` [pixels, N] and `label_int`."""

import io
import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from torchcaps.data import labels, limits
from torchcaps.data.parts import (
    ArraySplit,
    RawSplit,
    RawSplits,
    ReadOptions,
    array_chunks,
    check_counts,
    index_name,
)
from torchcaps.data.pixels import check_numeric
from torchcaps.data.readers.files import by_split
from torchcaps.data.spool import Spool
from torchcaps.data.summary import note
from torchcaps.errors import TorchcapsError
from torchcaps.messages import reading

_MATRIX, _COMPRESSED = 14, 15
_PLAIN_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}
_CELL, _STRUCT = 1, 2
_PLAIN_CLASSES = {4, *range(6, 16)}  # text and numbers
_COMPLEX = 0x800
_MAX_DEPTH = 16


def read(files: Sequence[Path]) -> RawSplits:
    """Some files, split by their names; numbered batches are joined."""
    note("Images and labels from the struct affNISTdata of MATLAB files.")
    groups = by_split(files, numbered=True)
    return {split: partial(_read_batches, group) for split, group in groups.items()}


def _read_batches(files: Sequence[Path], options: ReadOptions) -> RawSplit:
    spool = Spool()
    answers: list[str] = []
    for path in files:
        images, found = _load(path)
        if answers and images.shape[1:] != spool.shape(0)[1:]:
            raise TorchcapsError(f"{path} has images of another size than {files[0].name}")
        for chunk in array_chunks(images):
            spool.append(chunk)
        answers += [found.names[code] for code in found.values]
    found = labels.from_names(answers)
    return ArraySplit(str(files[0]), found, index_name, files, spool.__iter__, options)


def _load(path: Path) -> tuple[np.ndarray, labels.Labels]:
    from scipy.io import loadmat  # Slow to import.

    try:
        with reading(path):
            content = loadmat(_checked(path), variable_names=["affNISTdata"])
    except (TorchcapsError, MemoryError):
        raise
    except Exception as error:  # SciPy raises many kinds on a damaged file
        raise TorchcapsError(f"{path} is damaged or cut short: {error}") from error
    record = content.get("affNISTdata", np.zeros(0))
    if record.size != 1 or not {"image", "label_int"} <= set(record.dtype.names or ()):
        raise TorchcapsError(f"{path} has no struct affNISTdata with image and label_int")
    images = record["image"].item().T
    check_numeric(images.dtype, path)
    limits.check_array(path, images.shape, images.itemsize, streamed=False)
    found = labels.from_array(record["label_int"].item().ravel(), path)
    check_counts(path, len(images), len(found.values))
    return images, found


def _checked(path: Path) -> io.BytesIO:
    """The file, unpacked and with every declared size checked: SciPy allocates on trust."""
    limits.check_bytes(path, path.stat().st_size, streamed=False)
    data = memoryview(path.read_bytes())
    if data[124:128] != b"\0\1IM":
        raise TorchcapsError(f"{path} is not a little-endian MATLAB 5 to 7 file; save it with -v7")
    checked = io.BytesIO()
    checked.write(data[:128])
    for kind, body in _elements(data[128:], padded=False):
        if kind == _COMPRESSED:
            kind, size = struct.unpack("<II", zlib.decompressobj().decompress(body[:1024], 8))
            limits.check_bytes(path, checked.tell() + size, streamed=False)
            stream = zlib.decompressobj()
            body = memoryview(stream.decompress(body, size + 16))[8 : 8 + size]
            if len(body) != size or not stream.eof:
                raise ValueError(f"a variable does not have the {size:,} bytes that it declares")
        if kind != _MATRIX:
            raise ValueError("a variable is not an array")
        _check_matrix(body, 0)
        checked.write(struct.pack("<II", kind, len(body)))
        checked.write(body)
    checked.seek(0)
    return checked


def _elements(data: memoryview, *, padded: bool = True) -> Iterator[tuple[int, memoryview]]:
    at = 0
    while at < len(data):
        kind, size = struct.unpack_from("<II", data, at)
        if kind >> 16:  # a small element, with its data inside its tag
            yield kind & 0xFFFF, data[at + 4 : at + 4 + min(kind >> 16, 4)]
            at += 8
            continue
        if size > len(data) - at - 8:
            raise ValueError(f"an element declares {size:,} bytes, more than the file holds")
        yield kind, data[at + 8 : at + 8 + size]
        at += 8 + size + (-size % 8 if padded else 0)


def _check_matrix(body: memoryview, depth: int) -> None:
    if not body:
        return
    (_, flags), (_, dimensions), _, *contents = _elements(body)
    flag, _ = struct.unpack("<II", flags)
    count = math.prod(np.frombuffer(dimensions, "<u4").tolist())
    if count > len(body):
        raise ValueError(f"an array declares {count:,} values in {len(body):,} bytes")
    if flag & 0xFF in _PLAIN_CLASSES:
        sound = len(contents) == 1 + bool(flag & _COMPLEX)
        if not sound or any(kind not in _PLAIN_TYPES for kind, _ in contents):
            raise ValueError("an array's values are of no known type")
        return
    if flag & 0xFF not in (_CELL, _STRUCT) or depth > _MAX_DEPTH:
        raise ValueError("it holds something other than numbers, text, cells and structs")
    if flag & 0xFF == _STRUCT:
        (_, name_length), (_, names), *contents = contents
        count *= len(names) // struct.unpack("<I", name_length)[0]
    if len(contents) != count or any(kind != _MATRIX for kind, _ in contents):
        raise ValueError("a struct or a cell array lacks some of its members")
    for _, member in contents:
        _check_matrix(member, depth + 1)
