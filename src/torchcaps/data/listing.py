"""What is in a folder, and what the names of files say."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from torchcaps.data.kinds import NOUNS, dims_advice, is_input_file
from torchcaps.data.pictures import has_image_suffix
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list, reading, warn

SPLITS = ("train", "validation", "test")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
_LITTER = {
    "__macosx",
    "__pycache__",
    "thumbs.db",
    "ehthumbs.db",
    "desktop.ini",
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


def natural_key(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `2` before `10` and disregards letter case."""
    pieces = re.split(r"([0-9]{1,100})", unicodedata.normalize("NFC", name).casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def is_litter(name: str) -> bool:
    """Whether an operating system, an editor or a notebook left this file or folder."""
    folded = name.casefold()
    return folded.startswith((".", "~$")) or folded.endswith("zone.identifier") or folded in _LITTER


def entries(folder: Path, hidden: list[Path] | None = None) -> tuple[list[Path], list[Path]]:
    """The subfolders and the files of a folder, in natural order, without litter.

    Pictures that only a leading dot hides are added to `hidden`.
    """
    folders: list[Path] = []
    files: list[Path] = []
    with reading(folder), os.scandir(folder) as scan:
        for entry in sorted(scan, key=lambda entry: natural_key(entry.name)):
            if not is_litter(entry.name):
                (folders if _is_folder(entry) else files).append(folder / entry.name)
            elif hidden is not None and has_image_suffix(entry.name) and entry.name[:2] != "._":
                hidden.append(folder / entry.name)
    return folders, files


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link in a circle, or into a closed folder; see `dead_ends`
        return False


def dead_ends(files: Iterable[Path]) -> list[Path]:
    """The links that lead nowhere, and so may stand for folders."""
    return [file for file in files if not os.path.exists(file)]  # noqa: PTH110 (never raises)


def _walk(folder: Path, hidden: list[Path], above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every file under a folder, through links too."""
    real = folder.resolve()
    if real in above:
        raise TorchcapsError(f"{folder} is a link to a folder that contains it")
    folders, files = entries(folder, hidden)
    yield from files
    for inner in folders:
        yield from _walk(inner, hidden, (*above, real))


def images_under(folder: Path, left_out: list[Path], dims: int = 2) -> list[Path]:
    """The inputs under a folder; its other files are added to `left_out`."""
    images: list[Path] = []
    for path in _walk(folder, left_out):
        (images if is_input_file(path, dims) else left_out).append(path)
    return images


def plural(dims: int) -> str:
    """What files with so many axes hold."""
    return "images" if dims == 2 else f"{NOUNS[dims]}s"


def warn_not_images(left_out: list[Path], dims: int) -> None:
    """Name the files that were passed over."""
    if left_out:
        names = format_list(left_out)
        warn(f"left out, as they are hidden, broken links or not {plural(dims)}: {names}")


def find_images(paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> list[Path]:
    """List the given files, and the pictures anywhere under the given folders.

    Arguments keep their order, and each folder is sorted naturally. The litter of operating
    systems and notebooks is left out; a warning names any other file that is.

    Raises:
        TorchcapsError: A path does not exist, or a folder has no pictures.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     for name in ("10.png", "2.JPG", "Thumbs.db"):
        ...         pathlib.Path(folder, name).touch()
        ...     [path.name for path in find_images([folder])]
        ['2.JPG', '10.png']
    """
    return find_inputs(paths, 2)


def find_inputs(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]], dims: int
) -> list[Path]:
    """`find_images` for any number of axes."""
    found: list[Path] = []
    left_out: list[Path] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(given)
        with reading(path):
            is_folder, exists = path.is_dir(), path.exists()
        if not exists:
            raise TorchcapsError(f"{path} does not exist")
        images = images_under(path, left_out, dims) if is_folder else [path]
        if not images:
            raise TorchcapsError(f"{path} has no {plural(dims)} in it{dims_advice(left_out, dims)}")
        found += images
    warn_not_images(left_out, dims)
    return found
