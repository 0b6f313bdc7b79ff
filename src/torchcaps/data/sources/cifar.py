"""CIFAR-10's binary batches: a byte for the label, then 32×32 of red, of green and of blue."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from torchcaps.data import labels, limits
from torchcaps.data.parts import (
    ArraySplit,
    RawSplit,
    RawSplits,
    ReadOptions,
    index_name,
    stream_chunks,
)
from torchcaps.data.pixels import BYTE
from torchcaps.data.readers.files import by_split
from torchcaps.data.summary import note
from torchcaps.errors import TorchcapsError
from torchcaps.messages import reading

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
NAMES_FILE = "batches.meta.txt"
_RECORD = 1 + 3 * 32 * 32


def is_batch(path: Path) -> bool:
    """Whether a file is named like one of the batches."""
    return re.fullmatch(r"(data|test)_batch(_\d+)?\.bin", path.name.casefold()) is not None


def read(files: Sequence[Path]) -> RawSplits:
    """Some batches, split by their names."""
    note("Images and labels from CIFAR-10 batches.")
    groups = by_split(files, numbered=True)
    return {split: partial(_read_batches, group) for split, group in groups.items()}


def _records(path: Path) -> Iterator[np.ndarray]:
    with reading(path), path.open("rb") as file:
        size = path.stat().st_size
        if size == 0 or size % _RECORD:
            raise TorchcapsError(
                f"{path} is cut short or is no CIFAR-10 batch: "
                f"its {size:,} bytes are not whole records of {_RECORD:,}"
            )
        limits.check_bytes(path, size, streamed=True)
        yield from stream_chunks(file, (size // _RECORD, _RECORD), np.dtype(np.uint8), path)


def _class_names(folder: Path) -> Sequence[str]:
    path = folder / NAMES_FILE
    if not path.is_file():
        return CLASSES
    with reading(path):
        lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    return [name for line in lines if (name := labels.clean_name(line))]


def _read_batches(files: Sequence[Path], options: ReadOptions) -> RawSplit:
    names, found = _class_names(files[0].parent), []
    for path in files:
        codes = np.concatenate([records[:, 0].copy() for records in _records(path)])
        if codes.max() >= len(names):
            raise TorchcapsError(
                f"{path}, {index_name(int(codes.argmax()))}: "
                f"the label is {codes.max()}, but there are {len(names)} classes"
            )
        found += [names[code] for code in codes]

    def chunks() -> Iterator[np.ndarray]:
        for path in files:
            yield from (records[:, 1:].reshape(-1, 3, 32, 32) for records in _records(path))

    layout = replace(options, channels_last=False)
    return ArraySplit(
        str(files[0]), labels.from_names(found), index_name, files, chunks, layout, BYTE
    )
