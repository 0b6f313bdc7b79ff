"""CIFAR-10's binary batches: a byte for the label, then 32×32 of red, of green and of blue."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from torchcaps.data import labels, limits
from torchcaps.data.io.streams import stream_chunks
from torchcaps.data.listing import Listing
from torchcaps.data.manifest import Manifest, Manifests, Stack, index_name
from torchcaps.data.request import Request
from torchcaps.data.sample import BYTE
from torchcaps.data.sources.layouts import ARRAYS, numbered_files, register_layout
from torchcaps.errors import TorchcapsError
from torchcaps.files import read_text
from torchcaps.messages import reading

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_RECORD = 1 + 3 * 32 * 32


@register_layout(rank=ARRAYS)
def cifar_batches(listing: Listing, request: Request) -> Manifests | None:
    """Any one `.bin` file, or the files of a folder that are named like the batches."""
    pattern = r".+\.bin(\.gz)?" if listing.is_file else r"(data|test)_batch(_\d+)?\.bin"
    files = [file for file in listing.files if re.fullmatch(pattern, file.name.lower())]
    return numbered_files(listing, files, read_batches)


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


def read_batches(files: Sequence[Path]) -> Manifest:
    """The batches of one split."""
    listed = files[0].with_name("batches.meta.txt")
    lines = read_text(listed).splitlines() if listed.is_file() else CLASSES
    names, found = [name for line in lines if (name := labels.clean_name(line))], []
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

    return Manifest(
        title=str(files[0]),
        inputs=Stack(len(found), chunks, files=files, channels_last=False, scale=BYTE),
        labels=labels.from_names(found),
        notes=("Images and labels from CIFAR-10 batches.",),
    )
