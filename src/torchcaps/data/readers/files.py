"""What the readers of files share."""

import gzip
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from torchcaps.data.listing import split_mentioned
from torchcaps.data.parts import RawSplits
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list, reading


@contextmanager
def unpacked(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, through gzip if its first bytes say so: browsers unpack without renaming."""
    with reading(path), path.open("rb") as file:
        if file.peek(2)[:2] == b"\x1f\x8b":
            with gzip.open(file) as inner:
                yield cast(IO[bytes], inner)
        else:
            yield file


def suffix(path: Path) -> str:
    """A file's lower-case ending, before any `.gz`."""
    return Path(path.name.casefold().removesuffix(".gz")).suffix


def by_split(paths: Sequence[Path], *, numbered: bool = False) -> dict[str, list[Path]]:
    """Group files or folders by the split in their names; training, if they mention none.

    A split has one path, or with `numbered`, several whose names differ only in their digits.
    """
    groups: dict[str, list[Path]] = {}
    for path in paths:
        groups.setdefault(split_mentioned(path.name) or "train", []).append(path)
    for split, group in groups.items():
        series = {re.sub("[0-9]+", "", path.name) for path in group} if numbered else group
        if len(series) > 1:
            raise TorchcapsError(
                f"{group[0].parent} has several candidates for the {split} split: "
                f"{format_list([path.name for path in group])}. "
                "Name the one to use, or move the others."
            )
    return groups


def add_split(splits: RawSplits, split: str, inner: RawSplits, path: Path) -> None:
    """Add the content of a file or a folder that is named after a split."""
    if len(inner) == 1:
        inner = {split: next(iter(inner.values()))}
    if (split != "train" and len(inner) > 1) or splits.keys() & inner.keys():
        raise TorchcapsError(f"{path} is named after one split, but holds {', '.join(inner)}")
    splits.update(inner)
