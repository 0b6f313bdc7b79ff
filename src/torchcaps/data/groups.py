"""Cases that belong together: those of one stated group, those of one patient, and copies."""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from torchcaps.data.dataset import Data, Identities, Split
from torchcaps.data.manifest import rows_per_chunk
from torchcaps.data.sample import Shape
from torchcaps.data.transforms.intensity import as_unit
from torchcaps.errors import TorchcapsError
from torchcaps.messages import NOUNS, format_list

_NO_PATIENT = re.compile(r"anon|anonym(ous|i[sz]ed)?|unknown|none|n/?a", re.IGNORECASE)


class SharedCopiesError(TorchcapsError):
    """Too little would be left to train on, in data that states no groups."""


def digests(items: Iterable[Any]) -> np.ndarray:
    """64 bits for the bytes of each item."""
    each = (int.from_bytes(hashlib.sha256(item).digest()[:8], signed=True) for item in items)
    return np.fromiter(each, np.int64)


def identify(stored: Callable[[np.ndarray], np.ndarray], shape: Shape, *names: Any) -> Identities:
    """Reads each case once. The `names` are the other columns, from `group` on."""
    found, blank, step = [], [], rows_per_chunk(shape)
    count = len(names[0])
    for start in range(0, count, step):
        batch = stored(np.arange(start, min(start + step, count)))
        found.append(digests(as_unit(batch)))
        blank.append(np.ptp(batch.reshape(len(batch), -1), axis=1) == 0)
    return Identities(np.concatenate(found), np.concatenate(blank), *map(np.asarray, names))


def false_patients(data: Data, names: Iterable[str]) -> list[str]:
    """The IDs in these splits that stand for nobody, as one does that every file has."""
    found = np.unique(np.concatenate([data.splits[name].identities.patient for name in names]))
    ids = [each for each in found.tolist() if each]
    return ids if len(ids) == 1 else list(filter(_NO_PATIENT.fullmatch, ids))


def with_groups(data: Data, names: Sequence[str]) -> Data:
    """The data with the groups of these splits, each found within its split."""
    unused = false_patients(data, names)
    splits: dict[str, Any] = {name: _grouped(data.splits[name], name, unused) for name in names}
    notes = [
        f"The patient ID {each!r} tells no patients apart, and is not used." for each in unused
    ]
    counts = {n: len(np.unique(s.groups)) for n, s in splits.items() if s.groups is not None}
    if counts:
        sizes = ", ".join(f"{counts.get(name, 'none')} in {name}" for name in names)
        notes.append(f"Groups: {sizes}.")
    for _, (patients, _), (_, contents) in (_links(splits[name], unused) for name in counts):
        if len(patients):
            notes.append("The files' patient IDs are groups; --no-groups turns that off.")
        if len(np.unique(contents)) < len(contents):
            notes.append("Exact copies are in one group; --no-groups turns that off.")
    earlier = [line for line in data.summary if not line.startswith("Groups:")]
    return replace(data, **splits, summary=tuple(dict.fromkeys([*earlier, *notes])))


def separated(data: Data) -> Data:
    """The data with all its groups. One that lies in two splits stays in the later one."""
    if data.grouping != "pending":
        return data
    data = replace(with_groups(data, list(data.splits)), grouping="found")
    unused, noun = false_patients(data, data.splits), NOUNS[data.preprocessing.dims]
    for name, later in ("validation", ["test"]), ("train", ["validation", "test"]):
        split, others = getattr(data, name), [each for each in later if each in data.splits]
        if split is None:
            continue
        shared = np.zeros(len(split), bool)
        for other in others:
            pairs = zip(_links(split, unused), _links(data.splits[other], unused), strict=True)
            for (rows, keys), (_, theirs) in pairs:
                shared[rows[np.isin(keys, theirs)]] = True
        if not (shared := whole_groups(split, shared)).any():
            continue
        fact = (
            f"{shared.sum():,} of the {len(split):,} {noun}s in {name} share a group or a copy "
            f"with {' or '.join(others)}"
        )
        if name == "train":
            _check_rest(data, split, shared, fact)
        rest: dict[str, Any] = {name: None if shared.all() else split.subset(~shared)}
        note = f"{fact}, and are left out; the first is {split.name(int(shared.argmax()))}."
        data = replace(data, **rest, summary=(*data.summary, note))
    return data


def whole_groups(split: Split, marked: np.ndarray) -> np.ndarray:
    """The marked cases, and all others of their groups."""
    return marked if split.groups is None else np.isin(split.groups, split.groups[marked])


def _check_rest(data: Data, train: Split, shared: np.ndarray, fact: str) -> None:
    before = data.task.class_counts(train.labels)
    after = data.task.class_counts(train.labels[~shared], len(before))
    lost = [data.class_names[index] for index in np.flatnonzero((before > 0) & (after == 0))]
    if (is_most := shared.mean() > 0.5) or lost:
        left = "too few" if is_most else f"none of {format_list(lost)}"
        is_stated = train.identities.has_names
        raise (TorchcapsError if is_stated else SharedCopiesError)(
            f"{data.source}: {fact}, which leaves {left} to train on. Divide the data by group, "
            "or give --no-groups to use its splits as they are"
        )


def _links(split: Split, unused: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
    """For groups, patients and contents: the rows that have one, and those."""
    known = split.identities
    # Blank frames are equal without being copies, and drawn images are never trained on as stored.
    columns = [
        (known.group, known.group != ""),
        (known.patient, ~np.isin(known.patient, ["", *unused])),
        (known.content, ~known.is_blank & (not split.is_generated)),
    ]
    return [(np.flatnonzero(counts), keys[counts]) for keys, counts in columns]


def _grouped(split: Split, title: str, unused: Sequence[str]) -> Split:
    """A group is all cases that some chain of links connects. It has the name of its first."""
    links, starts, ends = _links(split, unused), [], []
    for rows, keys in links:
        _, first, places = np.unique(keys, return_index=True, return_inverse=True)
        starts.append(rows)
        ends.append(rows[first][places])
    edges = np.concatenate(starts), np.concatenate(ends)
    named = {row: name for rows, keys in links[1::-1] for row, name in zip(rows, keys, strict=True)}
    if not named and np.array_equal(*edges):
        return replace(split, groups=None)
    from scipy.sparse import coo_matrix, csgraph  # slow to import

    # Not an array, whose 64-bit indices SciPy 1.11 misreads here.
    graph = coo_matrix((np.ones(len(edges[0])), edges), shape=(len(split), len(split)))
    codes = csgraph.connected_components(graph, directed=False)[1]
    firsts = np.unique(codes, return_index=True)[1]
    return replace(split, groups=np.array([named.get(i, f"{title} {i}") for i in firsts])[codes])
