"""What a run knows of its data: where it lies, how it was read, and what it held."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchcaps.checkpoint import layout
from torchcaps.data import Data, Split
from torchcaps.data.listing import SPLITS, is_litter, split_named
from torchcaps.data.parts import rows_per_chunk
from torchcaps.data.pictures import has_image_suffix
from torchcaps.data.readers import can_open, generated

DIGESTS = "digests.safetensors"

Digests = dict[str, np.ndarray]  # Sorted int64 under "train", "validation" and "groups".

# The record's own entries settle these keywords of `load_data`.
_SETTLED = ("class_names", "preprocessing", "multi_label", "image_size", "fit", "pixel_range")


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
        "checksums": {name: f"{checksum(splits[name], images[name]):016x}" for name in splits},
        "files": file_stamp(source, data),
    }
    images.pop("test", None)
    groups = [group_digests(splits[name]) for name in images]
    if known := [each for each in groups if each is not None]:
        images["groups"] = np.concatenate(known)
    return table, {name: np.unique(values) for name, values in images.items()}


def write_digests(folder: Path, digests: Digests, *, init: Path | None = None) -> None:
    """Writes a run's digests, with those of the run `init` whose weights it starts from."""
    for name, earlier in ((init and read_digests(init)) or {}).items():
        digests = digests | {name: np.union1d(earlier, digests.get(name, earlier))}
    layout.write_tensors(folder / DIGESTS, {k: torch.from_numpy(v) for k, v in digests.items()}, {})


def read_digests(folder: Path) -> Digests | None:
    if not (folder / DIGESTS).exists():
        return None
    return {name: each.numpy() for name, each in layout.read_tensors(folder / DIGESTS)[0].items()}


def reading_options(table: Mapping[str, Any]) -> dict[str, Any]:
    """The recorded keywords of `load_data` that a run's classes and preprocessing leave open."""
    return {k: v for k, v in (table.get("options") or {}).items() if k not in _SETTLED}


def image_digests(split: Split) -> np.ndarray:
    """64 bits for each image as the model gets it, whichever file or array it came from."""
    step = rows_per_chunk(split.images(slice(1)).shape)
    return _digests(image for images, _ in split.batches(step) for image in images.numpy())


def group_digests(split: Split) -> np.ndarray | None:
    """64 bits for the name of each image's group, so that a run holds no patient's name."""
    groups = getattr(split, "groups", None)
    return None if groups is None else _digests(ascii(str(name)).encode() for name in groups)


def checksum(split: Split, digests: np.ndarray) -> int:
    """A sum over images with their labels and groups, so that those of a split's parts add up."""
    groups = group_digests(split)
    columns = [digests, split.labels.numpy(), *([] if groups is None else [groups])]
    rows = np.hstack([np.ascontiguousarray(c).reshape(len(c), -1).view(np.uint8) for c in columns])
    return int(_digests(rows).view(np.uint64).sum())


def _digests(items: Iterable[Any]) -> np.ndarray:
    each = (int.from_bytes(hashlib.sha256(item).digest()[:8], signed=True) for item in items)
    return np.fromiter(each, np.int64)


def file_stamp(source: Any, data: Data) -> str | None:
    """A hash of the names, sizes and times of a source's files, if its images are pictures there.

    While it stays the same, the training pictures need not be decoded to know that they do too.
    """
    splits = [split for name in SPLITS if (split := getattr(data, name)) is not None]
    if not isinstance(source, str | os.PathLike) or not has_image_suffix(splits[0].name(0)):
        return None
    path, count = Path(_expanded(source)), sum(map(len, splits))
    root, most = path if path.is_dir() else path.parent, 4 * count + 1000
    found = list(islice(_walk(root), most))
    pictures = [file for file in found if has_image_suffix(file.name)]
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
        folders[:] = [name for name in folders if not is_litter(name)]
        yield from (Path(folder, name) for name in folders + names if not is_litter(name))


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


def source_at(location: Mapping[str, Any], folder: Path | None = None) -> Any:
    """The source for `load_data`, or None if it is not there.

    With `folder`, paths are those that lead from that run folder as they once did from the run's.
    """
    if "splits" in location:
        splits = {name: source_at(each, folder) for name, each in location["splits"].items()}
        return splits if all(splits.values()) else None
    if "name" in location:
        name = location["name"]
        if "of" in location:
            inner = source_at(location["of"], folder)
            name = inner and f"{name}:{inner}"
        return None if not name or Path(name).exists() else name  # A path would win over a name.
    path = location["path"]
    if folder is not None and "from_run" in location:
        path = os.path.normpath(folder.resolve() / location["from_run"])
    return path if Path(path).exists() else None


def is_same_source(source: Any, other: Any) -> bool:
    """Whether a name or a path, as a user gives it, is the source that `source_at` gave."""
    if not isinstance(source, str | os.PathLike) or not isinstance(other, str):
        return False
    location = _locate(source, Path.cwd())
    return location is not None and source_at(location) == other


def _expanded(source: Any) -> str:
    return os.path.expanduser(source)  # noqa: PTH111 (pathlib raises on an unknown user)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
