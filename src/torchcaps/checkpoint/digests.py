"""Hashes of images and groups, by which a run recognises what it has seen."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchcaps.checkpoint import layout
from torchcaps.data import Split
from torchcaps.data.manifest import rows_per_chunk

Digests = dict[str, np.ndarray]  # Sorted int64 under "train", "validation" and "groups".


def image_digests(split: Split) -> np.ndarray:
    """64 bits for each image as the model gets it, whichever file or array it came from."""
    step = rows_per_chunk(split.images(slice(0)).shape[1:])
    return _digests(image for images, _ in split.batches(step) for image in images.numpy())


def group_digests(split: Split) -> np.ndarray | None:
    """64 bits for the name of each image's group, so that a run holds no patient's name."""
    groups = split.groups
    return None if groups is None else _digests(ascii(str(name)).encode() for name in groups)


def checksum(split: Split, images: np.ndarray) -> int:
    """A sum over `image_digests` with labels and groups, so that the parts of a split add up."""
    groups = group_digests(split)
    columns = [images, split.labels.numpy(), *([] if groups is None else [groups])]
    rows = np.hstack([np.ascontiguousarray(c).reshape(len(c), -1).view(np.uint8) for c in columns])
    return int(_digests(rows).view(np.uint64).sum())


def _digests(items: Iterable[Any]) -> np.ndarray:
    each = (int.from_bytes(hashlib.sha256(item).digest()[:8], signed=True) for item in items)
    return np.fromiter(each, np.int64)


def write_digests(folder: Path, digests: Digests, *, init: Path | None = None) -> None:
    """Writes a run's digests, with those of the run `init` whose weights it starts from."""
    for name, earlier in ((init and read_digests(init)) or {}).items():
        digests = digests | {name: np.union1d(earlier, digests.get(name, earlier))}
    tensors = {name: torch.from_numpy(values) for name, values in digests.items()}
    layout.write_tensors(folder / layout.DIGESTS, tensors, {})


def read_digests(folder: Path) -> Digests | None:
    if not (folder / layout.DIGESTS).exists():
        return None
    tensors, _ = layout.read_tensors(folder / layout.DIGESTS)
    return {name: each.numpy() for name, each in tensors.items()}
