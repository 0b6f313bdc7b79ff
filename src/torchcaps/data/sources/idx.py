"""IDX files, the format of MNIST and its relatives, gzipped or not."""

import gzip
import struct
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from torchcaps.data import labels, limits
from torchcaps.data.io.streams import stream_chunks, unpacked
from torchcaps.data.listing import Listing, split_mentioned, words
from torchcaps.data.manifest import Manifest, Manifests, Stack
from torchcaps.data.request import Request
from torchcaps.data.sources.layouts import ARRAYS, register_layout, warn_others_unused
from torchcaps.errors import TorchcapsError
from torchcaps.messages import warn

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_idx(path: Path) -> bool:
    """Whether a file is named like an IDX file."""
    name = path.name.casefold().removesuffix(".gz")
    return name.endswith(("ubyte", ".idx")) or any(f"idx{n}" in words(name)[-2:] for n in "1234")


def _header(file: IO[bytes], path: Path) -> tuple[tuple[int, ...], np.dtype]:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES or not 1 <= magic[3] <= 4:
        raise TorchcapsError(f"{path} is not an IDX file: it starts with {magic!r}")
    sizes = file.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
        raise TorchcapsError(f"{path} is cut short within its header")
    shape, dtype = struct.unpack(f">{magic[3]}I", sizes), np.dtype(_TYPES[magic[2]])
    declared = limits.check_array(path, shape, dtype.itemsize, streamed=not _holds_labels(path))
    size = path.stat().st_size
    if declared > size * (limits.DEFLATE_RATIO if isinstance(file, gzip.GzipFile) else 1):
        raise TorchcapsError(
            f"{path} is cut short: it declares {declared:,} bytes of data in a file of {size:,}"
        )
    return shape, dtype


def _chunks(path: Path) -> Iterator[np.ndarray]:
    with unpacked(path) as file:
        yield from stream_chunks(file, *_header(file, path), path)


def read_array(path: Path) -> np.ndarray:
    return np.concatenate(list(_chunks(path)))


def _holds_labels(path: Path) -> bool:
    return bool({"label", "labels", "idx1"} & set(words(path.name)))


def read_pair(images: Path, answers: Path, names: Sequence[str] = ()) -> Manifest:
    """A file of images and its file of labels, which `names` may translate."""
    with unpacked(images) as file:
        shape, _ = _header(file, images)
    found = labels.from_array(read_array(answers), answers)
    return Manifest(
        title=str(images),
        inputs=Stack(shape[0], partial(_chunks, images), files=[images]),
        labels=labels.renamed(found, dict(enumerate(names))) or found,
        notes=("Images and labels from IDX files.",),
    )


def _set_name(path: Path) -> str:
    """What a file's name has in common with its partner's."""
    roles = ("image", "images", "label", "labels", "gz", "ubyte", "int", "float")
    return " ".join(w for w in words(path.name) if w not in roles and not w.startswith("idx"))


@register_layout(rank=ARRAYS)
def idx_files(listing: Listing, request: Request) -> Manifests | None:
    """One IDX file and its partner, or those of a folder, split by their names."""
    if not any(map(is_idx, listing.files)):
        return None
    warn_others_unused(listing, "IDX files")
    folder = Listing(listing.path.parent) if listing.is_file else listing
    sets: dict[str, dict[bool, Path]] = {}
    # A file that lies unpacked beside its gzipped original takes its place.
    for file in sorted(filter(is_idx, folder.files), key=lambda path: path.suffix != ".gz"):
        sets.setdefault(_set_name(file), {})[_holds_labels(file)] = file
    found: Manifests = {}
    for name in dict.fromkeys(map(_set_name, filter(is_idx, listing.files))):
        pair, split = sets[name], "train" if listing.is_file else split_mentioned(name) or "train"
        if list(pair) == [False] and split == "test" and len(sets) > 1:
            warn(f"{pair[False]} has no labels, so it is left out")
        elif len(pair) == 1:
            [(has_labels, file)] = pair.items()
            wanted = "images" if has_labels else "labels"
            raise TorchcapsError(f"{file} needs one IDX file of {wanted} beside it, named alike")
        elif split in found:
            raise TorchcapsError(
                f"{listing} has several sets of IDX files for {split}. "
                "Name one file of images, or give each set its own folder."
            )
        else:
            found[split] = read_pair(pair[False], pair[True])
    return found or None
