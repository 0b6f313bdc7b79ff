"""Where a source of data lies, how to find it again, and whether its files were touched."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from torchcaps.data import Data
from torchcaps.data.io.formats import has_input_suffix
from torchcaps.data.listing import is_system_file
from torchcaps.data.sources import builtin, generated
from torchcaps.data.sources.opening import by_split_name, can_open


def is_built_in(source: Any) -> bool:
    named = isinstance(source, str) and source.casefold() in builtin.NAMES
    return named and not Path(source).exists()


def is_generated(source: str) -> bool:
    return generated.parse(source) is not None


def file_stamp(source: Any, data: Data) -> str | None:
    """A hash of the names, sizes and times of a source's files, if its images are pictures there.

    While it stays the same, the training pictures need not be decoded to know that they do too.
    """
    splits = list(data.splits.values())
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


def locate(source: Any, folder: Path) -> dict[str, Any] | None:
    """Where a source lies, whatever the working directory; None if it is in memory."""
    if isinstance(source, Mapping):
        splits = {name: locate(each, folder) for name, each in by_split_name(source).items()}
        return {"splits": splits} if all(splits.values()) else None
    if not isinstance(source, str | os.PathLike) or not can_open(str(source)):
        return None
    path = Path(_expanded(source))
    if not path.exists():
        made = generated.parse(str(source))
        return {"name": made[0], "of": locate(made[1], folder)} if made else {"name": str(source)}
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


def resolved(source: Any) -> Any:
    """A source as `source_at` would give it, so that two ways to one place are equal."""
    location = locate(source, Path.cwd())
    return location and source_at(location)


def _expanded(source: Any) -> str:
    return os.path.expanduser(source)  # noqa: PTH111 (pathlib raises on an unknown user)
