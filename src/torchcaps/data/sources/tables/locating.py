"""Finding the files that a table names, as its author wrote the names."""

import os
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from torchcaps.data.io.dicom import is_series
from torchcaps.data.io.formats import has_input_suffix
from torchcaps.data.labels import clean_name
from torchcaps.data.listing import Listing, dead_ends, is_system_file, matches, split_mentioned
from torchcaps.data.sources.masks import masks_among
from torchcaps.data.sources.tables.sheet import Sheet
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list

_Route = tuple[str, ...]


def _route(name: str) -> _Route:
    """A path's steps, without letter case or the differences between operating systems."""
    steps = clean_name(name).casefold().replace("\\", "/").split("/")
    return tuple(step for step in steps if step not in ("", "."))


class Locator:
    """Resolves names against a table's folder; only a name that is not there starts a search."""

    def __init__(self, sheet: Sheet) -> None:
        self._sheet, self._folder, self._closed = sheet, sheet.path.parent, list[Path]()

    def knows(self, name: str) -> bool:
        """Whether some input under the folder has this name, with or without its ending."""
        return any(step in self._files for step in _route(name)[-1:])

    def candidates(self, name: str) -> list[Path]:
        """The files that a name can mean."""
        path = self._as_written(name)
        return [path] if path else [path for path, _ in self._search(name)]

    def find(self, names: dict[int, str], split: str | None) -> tuple[dict[int, Path], list[str]]:
        """The file of each row of a split, and why the other rows have none."""
        paths, missing = {row: self._as_written(name) for row, name in names.items()}, []
        found = {row: self._search(names[row]) for row, path in paths.items() if path is None}
        has_own_folder = any(split in splits for each in found.values() for _, splits in each)
        for row, each in found.items():
            if has_own_folder:  # then another split's file of the same name is another case
                each = [f for f in each if split in f[1]] or [f for f in each if not f[1]]
            if len(each) > 1:
                routes = [path.relative_to(self._folder).parts for path, _ in each]
                masks = masks_among(routes, self._sheet.request.dims)
                each = [f for f, route in zip(each, routes, strict=True) if route not in masks]
            if len(each) > 1:
                choice = format_list([path for path, _ in each])
                raise TorchcapsError(
                    f"{self._sheet.where(row)}: {names[row]!r} could be {choice}; "
                    "choose with --pattern, as in '*.bmp' or 'FOLDER/*'"
                )
            if each:
                paths[row] = each[0][0]
                continue
            place = f"the {split} folder of " if found[row] else ""
            pattern = self._sheet.request.pattern
            fitting = f" that fits {pattern!r}" if pattern else ""
            closed = f" ({format_list(self._closed)} cannot be entered)" if self._closed else ""
            missing.append(
                f"{self._sheet.where(row)}: there is no {self._sheet.request.noun} "
                f"{names[row][:200]!r}{fitting} in {place}{self._folder}{closed}"
            )
        return {row: path for row, path in paths.items() if path}, missing

    def _as_written(self, name: str) -> Path | None:
        plain = name.strip().replace("\\", "/")
        for spelling in dict.fromkeys((name, plain, f"../{plain}" if "/" in plain[1:] else name)):
            path = self._folder / spelling
            if os.path.isfile(path) or self._is_series(path):  # noqa: PTH113 (never raises)
                return path
        return None

    def _is_series(self, path: Path) -> bool:
        dims = self._sheet.request.dims
        return dims == 3 and os.path.isdir(path) and is_series(Listing(path), dims)  # noqa: PTH112

    def _search(self, name: str) -> list[tuple[Path, set[str]]]:
        """What a name can mean, each with the splits of the folders that the name leaves out."""
        wanted = _route(name)
        return [
            (path, set(filter(None, map(split_mentioned, route[: -len(wanted)]))))
            for route, path in (self._files.get(wanted[-1], ()) if wanted else ())
            if all(a == b for a, b in zip(route[-2::-1], wanted[-2::-1], strict=False))
            if matches(path, self._sheet.request.pattern)
        ]

    @cached_property
    def _files(self) -> dict[str, list[tuple[_Route, Path]]]:
        """The inputs under the folder, by their names with and without the ending."""
        files, seen = defaultdict(list), set()
        walk = os.walk(
            self._folder, onerror=lambda e: self._closed.append(Path(e.filename)), followlinks=True
        )
        for place, inner, names in walk:
            if (real := os.path.realpath(place)) in seen:
                inner.clear()
                continue
            seen.add(real)
            inner[:] = sorted(name for name in inner if not is_system_file(name))
            folder, above = Path(place), _route(os.path.relpath(place, self._folder))
            self._closed += dead_ends(folder / name for name in names if "." not in name)
            if above and self._is_series(folder):
                files[above[-1]].append((above, folder))
                continue
            for name in sorted(names):
                if has_input_suffix(name, self._sheet.request.dims) and not is_system_file(name):
                    entry = (route := above + _route(name), folder / name)
                    for key in (route[-1], route[-1].removesuffix(".gz").rpartition(".")[0]):
                        files[key].append(entry)
        return files
