"""Finding the files that hold inputs."""

import os
from collections.abc import Iterable
from pathlib import Path

from torchcaps.data.io.dicom import is_series
from torchcaps.data.io.formats import dims_advice, has_input_suffix, is_input_file
from torchcaps.data.listing import Listing, matches
from torchcaps.errors import TorchcapsError
from torchcaps.messages import NOUNS, format_list, notice, printable, reading, warn

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def inputs_under(listing: Listing, dims: int, left_out: list[Path]) -> list[Path]:
    """The files and folders of slices anywhere under a folder; other files go to `left_out`."""
    inputs: list[Path] = []
    for folder in listing.walk():
        left_out += [path for path in folder.hidden if has_input_suffix(path.name, dims)]
        if is_series(folder, dims):
            inputs.append(folder.path)
            continue
        for path in folder.files:
            (inputs if is_input_file(path, dims) else left_out).append(path)
    return inputs


def matching(files: list[Path], pattern: str | None, where: object) -> list[Path]:
    """The files that the option `pattern` chooses, which must be some."""
    chosen = [file for file in files if matches(file, pattern)]
    if files and not chosen:
        raise TorchcapsError(
            f"{where}: the pattern {pattern!r} fits none of "
            f"{format_list([file.name for file in files])}; --pattern '*' takes all"
        )
    if len(chosen) < len(files):
        counts = f"{len(chosen):,} of {len(files):,} files"
        notice("%s", printable(f"In {where}, the pattern {pattern!r} fits {counts}."))
    return chosen


def warn_left_out(left_out: list[Path], dims: int) -> None:
    if left_out:
        names = format_list(left_out)
        warn(f"left out, as they are hidden, broken links or not {NOUNS[dims]}s: {names}")


def find_inputs(paths: Paths, dims: int, pattern: str | None = None) -> list[Path]:
    """`find_images` for any number of axes. The `pattern` chooses among a folder's files."""
    found: list[Path] = []
    left_out: list[Path] = []
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        with reading(path):
            if not path.exists():
                raise TorchcapsError(f"{path} does not exist")
        listing = Listing(path)
        inputs = [path] if listing.is_file else inputs_under(listing, dims, left_out)
        if not inputs:
            advice = dims_advice(left_out, dims)
            raise TorchcapsError(f"{path} has no {NOUNS[dims]}s in it{advice}")
        found += inputs if listing.is_file else matching(inputs, pattern, path)
    warn_left_out(left_out, dims)
    return found


def find_images(paths: Paths) -> list[Path]:
    """List the given files, and the pictures anywhere under the given folders.

    Arguments keep their order, and each folder is sorted naturally. The files of operating
    systems and notebooks are left out; a warning names any other file that is.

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
