"""What a run knows of its data: where it lies, how it was read, and what it held."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from torchcaps.checkpoint import layout
from torchcaps.checkpoint.record import Run
from torchcaps.data import Data, Preprocessing, Split
from torchcaps.data.io.formats import has_input_suffix
from torchcaps.data.listing import SPLITS, is_system_file, split_named
from torchcaps.data.manifest import rows_per_chunk
from torchcaps.data.sources import builtin, generated
from torchcaps.data.sources.opening import can_open
from torchcaps.errors import TorchcapsError

Digests = dict[str, np.ndarray]  # Sorted int64 under "train", "validation" and "groups".

_SURVEYED = 200  # Training images, which show whether they are centred.
# The record's own entries settle these keywords of `load_data`.
_SETTLED = (
    "class_names",
    "preprocessing",
    "multi_label",
    "dims",
    "image_size",
    "fit",
    "pixel_range",
)


class Fold(NamedTuple):
    """The fold that a run holds out: the `number`, from 1, of so many `folds` of this `seed`."""

    number: int
    folds: int
    seed: int

    def of(self, data: Data) -> Data:
        part = data.folds(self.folds, seed=self.seed)[self.number - 1]
        return replace(part, source=self.title(data))

    def title(self, data: Data) -> str:
        return f"fold {self.number} of {self.folds} of {data.source}"


@dataclass(frozen=True, kw_only=True)
class TracedData(Data):
    """Data that is read once for many runs, each of which still records how to read it again."""

    origin: Any
    options: Mapping[str, Any]
    fold: Fold | None = None


def describe_data(
    data: Data, source: Any, options: Mapping[str, Any], *, folder: Path, fingerprint: str
) -> tuple[dict[str, Any], Digests]:
    """A record's `training.data`, and what `write_digests` takes. It reads each image once.

    Args:
        data: As it is trained on, after its validation split.
        source: What `load_data` was given.
        options: Its keywords.
        folder: The run folder.
        fingerprint: Of the data before its validation split.
    """
    splits = {name: split for name in SPLITS if (split := getattr(data, name)) is not None}
    images = {name: image_digests(split) for name, split in splits.items()}
    fold = None
    if isinstance(source, TracedData):
        source, options, fold = source.origin, source.options, source.fold
    given = {key: value for key, value in options.items() if value is not None}
    given.pop("preprocessing", None)
    # Loaded data still has the name of its source, but not the options that it was read with.
    is_loaded = isinstance(source, Data)
    source = source.source if is_loaded else source
    table = {
        "source": data.source,
        "fingerprint": fingerprint,
        **{name: len(splits.get(name, ())) for name in SPLITS},
        "location": _locate(source, Path(os.path.realpath(folder))),
        "options": None if is_loaded else json.loads(json.dumps(given, default=_plain)),
        "checksums": {name: f"{_checksum(splits[name], images[name]):016x}" for name in splits},
        "files": _file_stamp(source, data),
        **({"fold": fold._asdict()} if fold else {}),
        "centred": _is_centred(data),
    }
    images.pop("test", None)
    groups = [group_digests(splits[name]) for name in images]
    if known := [each for each in groups if each is not None]:
        images["groups"] = np.concatenate(known)
    return table, {name: np.unique(values) for name, values in images.items()}


def _is_centred(data: Data) -> bool:
    """Whether nearly all training images show one large mark amid a plain ground, like MNIST."""
    if data.train is None or data.preprocessing.background is None:
        return False
    rows = torch.linspace(0, len(data.train) - 1, min(len(data.train), _SURVEYED)).long()
    images = (data.train.images(row[None])[0] for row in rows)
    return sum(map(data.preprocessing.looks_off_centre, images)) <= 0.02 * len(rows)


def learned_centred(run: Run | None, preprocessing: Preprocessing) -> bool:
    """Whether small or off-centre ink is new to a run. Without a record, if it has MNIST's size."""
    return bool(_table(run).get("centred", preprocessing.shape == (1, 28, 28)))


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


@dataclass(frozen=True, kw_only=True)
class KnownData:
    """What `describe_data` recorded, as seen from where the run is now.

    Attributes:
        typed: The source as it was given.
        title: Its full path, or its name.
        former: The source where it was, for `load_data`; None if nothing is there.
        beside: The same, at the way that led to it from the run folder.
        options: The keywords of `load_data` that the run's classes and preprocessing leave open;
            None if the data came already loaded.
        checksums: Of each split.
        stamp: See `_file_stamp`.
        fold: The fold that the run held out, if it is one of a comparison.
    """

    typed: str
    title: str
    former: Any
    beside: Any
    options: dict[str, Any] | None
    checksums: dict[str, int]
    stamp: str | None
    fold: Fold | None

    def as_divided(self, data: Data) -> Data:
        """The source's data in the run's splits."""
        return self.fold.of(data) if self.fold else data

    def is_at(self, source: Any, place: Any = None) -> bool:
        """Whether a source, as a user gives it, is this place; by default either of the run's."""
        location = _locate(source, Path.cwd())
        found = location and _source_at(location)
        return bool(found) and found in ([place] if place else [self.former, self.beside])

    def changed_splits(self, data: Data, source: Any) -> list[str]:
        """The splits whose images, labels or groups are not those on record."""
        expected = dict(self.checksums)
        if data.validation is None and "validation" in expected:  # Training set it aside.
            expected["train"] = (expected.get("train", 0) + expected.pop("validation")) % 2**64

        def differs(name: str) -> bool:
            split = getattr(data, name)
            try:
                found = None if split is None else _checksum(split, image_digests(split))
            except TorchcapsError:  # Such as a new class among the training images.
                return True
            return found != expected.get(name)

        untouched = isinstance(source, str) and source.casefold() in builtin.NAMES
        untouched = untouched and not Path(source).exists()
        if self.stamp is not None and self.options is not None:
            with suppress(TorchcapsError):
                untouched = _file_stamp(source, data) == self.stamp
        return list(filter(differs, ["test"] if untouched else SPLITS))


def read_known_data(run: Run) -> KnownData:
    table = run.training["data"]
    try:
        location, options = table["location"], table["options"]
        return KnownData(
            typed=table["source"],
            title=(location or {}).get("path", table["source"]),
            former=location and _source_at(location),
            beside=location and _source_at(location, run.path),
            options=options and {k: v for k, v in options.items() if _is_open(k, v)},
            checksums={name: int(text, 16) for name, text in table["checksums"].items()},
            stamp=table["files"],
            fold=Fold(**table["fold"]) if "fold" in table else None,
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise TorchcapsError(f"{run.path}: the record of its data is damaged ({error!r})") from None


def reading_options(run: Run | None) -> dict[str, Any]:
    """`KnownData.options`, or none for a run that has no such record."""
    return (read_known_data(run).options or {}) if run and "location" in _table(run) else {}


def _table(run: Run | None) -> dict[str, Any]:
    table = run.training.get("data") if run else None
    return table if isinstance(table, dict) else {}


def _is_open(option: str, value: Any) -> bool:
    """Whether an option was set, and no other entry of the record settles it."""
    return option not in _SETTLED and (value is not False or option == "channels_last")


def image_digests(split: Split) -> np.ndarray:
    """64 bits for each image as the model gets it, whichever file or array it came from."""
    step = rows_per_chunk(split.images(slice(1)).shape[1:])
    return _digests(image for images, _ in split.batches(step) for image in images.numpy())


def group_digests(split: Split) -> np.ndarray | None:
    """64 bits for the name of each image's group, so that a run holds no patient's name."""
    groups = split.groups
    return None if groups is None else _digests(ascii(str(name)).encode() for name in groups)


def _checksum(split: Split, digests: np.ndarray) -> int:
    """A sum over images with their labels and groups, so that those of a split's parts add up."""
    groups = group_digests(split)
    columns = [digests, split.labels.numpy(), *([] if groups is None else [groups])]
    rows = np.hstack([np.ascontiguousarray(c).reshape(len(c), -1).view(np.uint8) for c in columns])
    return int(_digests(rows).view(np.uint64).sum())


def _digests(items: Iterable[Any]) -> np.ndarray:
    each = (int.from_bytes(hashlib.sha256(item).digest()[:8], signed=True) for item in items)
    return np.fromiter(each, np.int64)


def _file_stamp(source: Any, data: Data) -> str | None:
    """A hash of the names, sizes and times of a source's files, if its images are pictures there.

    While it stays the same, the training pictures need not be decoded to know that they do too.
    """
    splits = [split for name in SPLITS if (split := getattr(data, name)) is not None]
    if not isinstance(source, str | os.PathLike) or not has_input_suffix(splits[0].name(0), 2):
        return None
    path, count = Path(_expanded(source)), sum(map(len, splits))
    root, most = path if path.is_dir() else path.parent, 4 * count + 1000
    found = list(islice(_walk(root), most))
    pictures = [file for file in found if has_input_suffix(file.name, 2)]
    if len(found) == most or len(pictures) < count:
        return None
    stamp = hashlib.sha256()
    try:
        for file in sorted(found if path.is_dir() else [path, *pictures]):
            stat = file.stat()
            if not file.is_dir():
                marks = file.relative_to(root).parts, stat.st_size, stat.st_mtime_ns
                stamp.update(ascii(marks).encode())
    except OSError:
        return None
    return stamp.hexdigest()[:16]


def _walk(root: Path) -> Iterable[Path]:
    for folder, folders, names in os.walk(root, followlinks=True):
        folders[:] = [name for name in folders if not is_system_file(name)]
        yield from (Path(folder, name) for name in folders + names if not is_system_file(name))


def _locate(source: Any, folder: Path) -> dict[str, Any] | None:
    """Where a source lies, whatever the working directory; None if it is in memory."""
    if isinstance(source, Mapping):
        given = {split_named(str(key)): each for key, each in source.items() if each is not None}
        splits = {name: _locate(each, folder) for name, each in given.items()}
        return {"splits": splits} if all(splits.values()) else None
    if not isinstance(source, str | os.PathLike) or not can_open(str(source)):
        return None
    path = Path(_expanded(source))
    if not path.exists():
        made = generated.parse(str(source))
        return {"name": made[0], "of": _locate(made[1], folder)} if made else {"name": str(source)}
    # A link to a file keeps its name, which may say its format and its split.
    path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    location = {"path": str(path)}
    with suppress(ValueError):  # On Windows, no path leads to another drive.
        location["from_run"] = Path(os.path.relpath(path, folder)).as_posix()
    return location


def _source_at(location: Mapping[str, Any], folder: Path | None = None) -> Any:
    """The source for `load_data`, or None if it is not there.

    With `folder`, paths are those that lead from that run folder as they once did from the run's.
    """
    if "splits" in location:
        splits = {name: _source_at(each, folder) for name, each in location["splits"].items()}
        return splits if all(splits.values()) else None
    if "name" in location:
        name = location["name"]
        if "of" in location:
            inner = _source_at(location["of"], folder)
            name = inner and f"{name}:{inner}"
        return None if not name or Path(name).exists() else name  # A path would win over a name.
    path = location["path"]
    if folder is not None and "from_run" in location:
        path = os.path.normpath(folder.resolve() / location["from_run"])
    return path if Path(path).exists() else None


def _expanded(source: Any) -> str:
    return os.path.expanduser(source)  # noqa: PTH111 (pathlib raises on an unknown user)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
