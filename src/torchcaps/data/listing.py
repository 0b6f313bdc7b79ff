"""What is in a folder, and what the names of files say."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from torchcaps.errors import TorchcapsError
from torchcaps.messages import reading

SPLITS = ("train", "validation", "test")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
CONTAINER_WORDS = {
    *("image", "images", "img", "imgs", "pictures", "photos", "files", "data", "dataset", "set"),
    *("scans", "volumes"),
}
_SYSTEM_FILES = {
    "__macosx",
    "__pycache__",
    "thumbs.db",
    "ehthumbs.db",
    "desktop.ini",
    "dicomdir",
    "icon\r",
    "$recycle.bin",
    "system volume information",
    "lost+found",
    "@eadir",
}


def split_named(name: str) -> str | None:
    """The split that a whole name such as `Val` stands for."""
    return _SPLIT_WORDS.get(name.strip().casefold())


def words(name: str) -> list[str]:
    """The lower-case words of a name such as `x_train`, `trainImages` or `t10k-labels.gz`."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def ucr_split(name: str) -> str | None:
    """The split of a file that is named as in the UCR archive: `FreezerSmallTrain_TEST.tsv`."""
    found = re.search(r"_(TRAIN|TEST)\.(tsv|txt|csv)(\.gz)?$", name)
    return found[1].casefold() if found else None


def split_mentioned(name: str) -> str | None:
    """The split that a name such as `mnist_test.csv` mentions; the first, if there are several."""
    return ucr_split(name) or next(filter(None, map(split_named, words(name))), None)


def suffix(path: Path) -> str:
    """A file's lower-case ending, before any `.gz`."""
    return Path(path.name.casefold().removesuffix(".gz")).suffix


def natural_key(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `2` before `10` and disregards letter case."""
    pieces = re.split(r"([0-9]{1,100})", unicodedata.normalize("NFC", name).casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def is_system_file(name: str) -> bool:
    """Whether an operating system, an editor, a notebook or a scanner left this file or folder."""
    folded = name.casefold()
    is_hidden = folded.startswith((".", "~$"))
    return is_hidden or folded.endswith("zone.identifier") or folded in _SYSTEM_FILES


def matches(path: Path, pattern: str | None) -> bool:
    """Whether the end of a path fits a pattern such as `*.bmp` or `images/*`, in any case."""
    return not pattern or Path(str(path).casefold()).match(pattern.casefold())


def dead_ends(files: Iterable[Path]) -> list[Path]:
    """The links that lead nowhere, and so may stand for folders."""
    return [file for file in files if not os.path.exists(file)]  # noqa: PTH110 (never raises)


class Listing:
    """A folder, read once and in natural order, without system files; or a single file.

    Attributes:
        path: The folder or the file.
        parent: The listing that this one was found in.
        is_file: Whether it is a file, and so the only one of its `files`.
    """

    def __init__(self, path: Path, parent: "Listing | None" = None) -> None:
        self.path, self.name, self.parent = path, path.name, parent
        self.is_file = parent is None and not path.is_dir()

    def __str__(self) -> str:
        return str(self.path)

    @cached_property
    def _entries(self) -> list[tuple[str, bool]]:
        """Each name, and whether it is a folder's."""
        above = self.parent
        while above is not None:
            if above.path.samefile(self.path):
                raise TorchcapsError(f"{self.path} is a link to a folder that contains it")
            above = above.parent
        with reading(self.path), os.scandir(self.path) as scan:
            found = [(entry.name, _is_folder(entry)) for entry in scan]
        return sorted(found, key=lambda entry: natural_key(entry[0]))

    @cached_property
    def folders(self) -> list["Listing"]:
        names = [] if self.is_file else [name for name, is_folder in self._entries if is_folder]
        return [Listing(self.path / name, self) for name in names if not is_system_file(name)]

    @cached_property
    def files(self) -> list[Path]:
        if self.is_file:
            return [self.path]
        names = (name for name, is_folder in self._entries if not is_folder)
        return [self.path / name for name in names if not is_system_file(name)]

    @property
    def hidden(self) -> list[Path]:
        """What only a leading dot hides, and so may be a user's own."""
        names = (name for name, _ in self._entries if name[0] == "." and name[:2] != "._")
        return [self.path / name for name in names]

    def walk(self) -> Iterator["Listing"]:
        """This folder and every one below it, through links too."""
        yield self
        for inner in self.folders:
            yield from inner.walk()


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link in a circle, or into a closed folder; see `dead_ends`
        return False
