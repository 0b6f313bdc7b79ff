"""Finding the picture that a table names, as its author wrote the name."""

import os
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from torchcaps.data.kinds import NOUNS, has_input_suffix
from torchcaps.data.labels import clean_name
from torchcaps.data.listing import dead_ends, is_litter, split_mentioned
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list


def _route(name: str) -> tuple[str, ...]:
    """A path's steps, without letter case or the differences between operating systems."""
    steps = clean_name(name).casefold().replace("\\", "/").split("/")
    return tuple(step for step in steps if step not in ("", "."))


class MissingPictureError(TorchcapsError):
    """A table names a picture that is not there."""


class Locator:
    """Resolves names against a table's folder; only a name that is not there starts a search."""

    def __init__(self, table: Path, dims: int) -> None:
        self._folder, self._dims = table.parent, dims
        self._closed: list[Path] = []

    def knows(self, name: str) -> bool:
        """Whether some picture under the folder has this name, with or without its ending."""
        return any(step in self._pictures for step in _route(name)[-1:])

    def find(self, name: str, split: str | None, where: str) -> Path:
        """The one picture that a name can mean; the folder of its `split` settles a tie."""
        for spelling in (name, name.strip().replace("\\", "/")):
            if os.path.isfile(path := self._folder / spelling):  # noqa: PTH113 (never raises)
                return path
        wanted = _route(name)
        if not wanted:
            raise MissingPictureError(f"{where} names no file")
        if len(wanted) > 1 and os.path.isfile(path := self._folder / ".." / spelling):  # noqa: PTH113
            return path
        found = [
            (route, path)
            for route, path in self._pictures.get(wanted[-1], ())
            if all(a == b for a, b in zip(route[-2::-1], wanted[-2::-1], strict=False))
        ]
        if len(found) > 1 and split:
            found = [f for f in found if split in map(split_mentioned, f[0][:-1])] or found
        if len(found) > 1:
            raise TorchcapsError(
                f"{where}: {name!r} could be {format_list([path for _, path in found])}"
            )
        if not found:
            closed = f" ({format_list(self._closed)} cannot be entered)" if self._closed else ""
            raise MissingPictureError(
                f"{where}: there is no {NOUNS[self._dims]} {name[:200]!r} in {self._folder}{closed}"
            )
        return found[0][1]

    @cached_property
    def _pictures(self) -> dict[str, list[tuple[tuple[str, ...], Path]]]:
        """The pictures under the folder, by their names with and without the ending."""
        pictures = defaultdict(list)
        seen = set()
        walk = os.walk(
            self._folder, onerror=lambda e: self._closed.append(Path(e.filename)), followlinks=True
        )
        for folder, inner, names in walk:
            real = os.path.realpath(folder)
            if real in seen:
                inner.clear()
                continue
            seen.add(real)
            inner[:] = sorted(name for name in inner if not is_litter(name))
            self._closed += dead_ends(Path(folder, name) for name in names if "." not in name)
            for name in sorted(names):
                if has_input_suffix(name, self._dims) and not is_litter(name):
                    path = Path(folder, name)
                    route = _route(str(path.relative_to(self._folder)))
                    for key in (route[-1], route[-1].removesuffix(".gz").rpartition(".")[0]):
                        pictures[key].append((route, path))
        return pictures
