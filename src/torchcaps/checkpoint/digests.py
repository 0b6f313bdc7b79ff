"""Hashes of images and groups, by which a run recognises what it has seen."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from torchcaps.checkpoint import layout
from torchcaps.checkpoint.shipped import is_shipped, run_folder
from torchcaps.data import Data, Split
from torchcaps.data.groups import digests as hashed
from torchcaps.data.groups import false_patients, whole_groups

# Sorted int64: the images of "train" and "validation", the "groups" of both, and "train_groups".
Digests = dict[str, np.ndarray]

# Those of the runs that models were loaded from.
OF_MODELS: WeakKeyDictionary[torch.nn.Module, Digests] = WeakKeyDictionary()


class Seen(NamedTuple):
    """Which cases of a split some weights have met, each as bool [N]."""

    equal: np.ndarray  # To an image of the training or of the validation split.
    trained: np.ndarray  # The case, a copy of it or its group changed the weights.
    met: np.ndarray  # It did that, or helped to pick them.


def seen_in(split: Split, digests: Digests, *, by_group: bool, blanks: bool = True) -> Seen:
    """Without `blanks`, a blank frame is not taken for a blank one that was seen."""
    known = split.identities
    trained, validated = (
        np.isin(known.content, digests.get(name, [])) & (blanks | ~known.is_blank)
        for name in ("train", "validation")
    )
    met = equal = trained | validated
    if by_group:
        stated = [each for each in known.names if (each != "").any()]
        for names in (*stated, *map(np.char.lower, stated)):
            own = _of_names(names)
            trained = trained | np.isin(own, digests.get("train_groups", []))
            met = met | np.isin(own, digests.get("groups", []))
        # An equal blank frame says nothing about the rest of its group.
        telling = ~known.is_blank
        trained, met = (each | whole_groups(split, each & telling) for each in (trained, met))
    return Seen(equal, trained, met | trained)


def digests_of(data: Data, earlier: Digests | None = None) -> Digests:
    """What a run sees of this data, and what the run that it starts from saw."""
    splits = {name: split for name, split in data.splits.items() if name != "test"}
    found = {name: split.identities.content for name, split in splits.items()}
    found["train_groups"] = _of_groups(data, [data.train])
    found["groups"] = _of_groups(data, splits.values())
    return joined(found, earlier or {})


def with_trained_groups(digests: Digests, data: Data) -> Digests:
    """For a run that recorded no `train_groups`: those of the cases here that it trained on."""
    if "train_groups" in digests:
        return digests
    trained = [
        split.subset(seen_in(split, digests, by_group=False, blanks=False).trained)
        for split in data.splits.values()
    ]
    groups = _of_groups(data, trained)
    return joined(digests, {"train_groups": groups, "groups": groups})


def with_converted(digests: Digests, before: Split, after: Split) -> Digests:
    """Adds the cases that they know, as another preprocessing gives them."""
    known = {before.name(row): each for row, each in enumerate(before.identities.content)}
    former = np.array([known.get(after.name(row), 0) for row in range(len(after))], np.int64)
    parts = [name for name in ("train", "validation") if name in digests]
    content = after.identities.content
    return joined(digests, {name: content[np.isin(former, digests[name])] for name in parts})


def joined(*parts: Digests) -> Digests:
    """All that any of them knows."""
    names = {name: None for part in parts for name in part}
    return {n: np.unique(np.concatenate([p[n] for p in parts if n in p])) for n in names}


def _of_groups(data: Data, splits: Iterable[Split | None]) -> np.ndarray:
    names = set[str]()
    if data.grouping != "none":
        unused = false_patients(data, data.splits)
        for known in (split.identities for split in splits if split is not None):
            names |= {*known.group.tolist()} | {*known.patient.tolist()}.difference(unused)
    names |= set(map(str.lower, names))  # Other data may write p1 for P1.
    return _of_names(np.array(sorted(names - {""}), str))


def _of_names(names: np.ndarray) -> np.ndarray:
    """64 bits for each, so that a run holds no patient's name."""
    distinct, places = np.unique(names, return_inverse=True)
    return hashed(ascii(name).encode() for name in distinct.tolist())[places]


def checksum(split: Split) -> int:
    """A sum over the cases, with labels and stated groups, so that the parts of a split add up."""
    known = split.identities
    columns = [known.content, split.labels.numpy()]
    if split.groups is not None and (known.group != "").any():
        columns.append(_of_names(known.group))
    rows = np.hstack([np.ascontiguousarray(c).reshape(len(c), -1).view(np.uint8) for c in columns])
    return int(hashed(rows).view(np.uint64).sum())


def write_digests(folder: Path, digests: Digests) -> None:
    tensors = {name: torch.from_numpy(values) for name, values in digests.items()}
    layout.write_tensors(folder / layout.DIGESTS, tensors, {})


def read_digests(folder: Path) -> Digests | None:
    path = folder / layout.DIGESTS
    if is_shipped(folder.name) and folder == run_folder(folder.name):
        # Shipped runs share the digests of their data's whole training split.
        path = folder.with_name(f"{folder.suffix[1:]}.{layout.DIGESTS}")
    if not path.exists():
        return None
    tensors, _ = layout.read_tensors(path)
    return {name: each.numpy().copy() for name, each in tensors.items()}  # Frees the file.
