"""The registry of file formats, and the one way in which a file becomes a `Sample`."""

import importlib
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from torchcaps.data import axes, limits
from torchcaps.data.listing import suffix
from torchcaps.data.request import Request
from torchcaps.data.sample import Sample, Shape
from torchcaps.errors import TorchcapsError
from torchcaps.messages import NOUNS, reading

Read = Callable[[Path, Request], Sample]
_Read = TypeVar("_Read", bound=Read)

_SIGNATURE_BYTES = 256
_PROSE = re.compile(r"(read_?me|licen[cs]e|notes?|info|sha\d+sums|md5sums?)\b.*txt")
_FOREIGN = (".wav", ".flac", ".mp3", ".ogg", ".mat", ".edf", ".bdf", ".h5", ".hdf5")


class UnreadableError(TorchcapsError):
    """One file is damaged or missing, and `skip_damaged` would go on without it."""


class UnsupportedError(TorchcapsError):
    """A file is sound, and must not be skipped, but cannot be used as it is."""


class MissingExtraError(UnsupportedError):
    """A file needs a package that is not installed."""


@dataclass(frozen=True)
class Format:
    """What `register_format` was told."""

    read: Read
    dims: int
    suffixes: tuple[str, ...]
    signature: re.Pattern[bytes] | None
    size: Callable[[Path], Shape] | None
    fallback: bool
    folders: bool


FORMATS: list[Format] = []


def register_format(
    *,
    dims: int,
    suffixes: Sequence[str] = (),
    signature: bytes | None = None,
    size: Callable[[Path], Shape] | None = None,
    fallback: bool = False,
    folders: bool = False,
) -> Callable[[_Read], _Read]:
    """Makes a kind of file known to every layout, and to `predict`.

    Decorate a function `read(path, request)` that returns a `Sample`. Whatever it raises becomes
    an error that names the file. Of two formats that fit a file, the later one reads it.

    Args:
        dims: 1 if such a file holds a signal, 2 for an image, 3 for a volume.
        suffixes: Its endings, such as `".nii.gz"`, in any letter case.
        signature: A regular expression for its first bytes, which wins over any ending.
        size: Reads its sizes from its header, to spare decoding it.
        fallback: Whether it is also tried on a file that is named outright and fits no format.
        folders: Whether it also reads a folder that is one input.

    Examples:
        >>> import numpy as np
        >>> @register_format(dims=1, suffixes=[".f32"])
        ... def read_floats(path, request):
        ...     return Sample(np.fromfile(path, "<f4")[None], rate=250.0)
    """
    if dims not in NOUNS or isinstance(suffixes, str) or not (suffixes or signature):
        raise TorchcapsError("register_format needs dims of 1, 2 or 3, and a list of suffixes")
    endings = tuple(each.casefold() for each in suffixes)
    pattern = None if signature is None else re.compile(signature, re.DOTALL)

    def register(read: _Read) -> _Read:
        FORMATS.insert(0, Format(read, dims, endings, pattern, size, fallback, folders))
        return read

    return register


@contextmanager
def optional_library(name: str, extra: str, reason: str) -> Iterator[Any]:
    """A library that comes with an extra, silent about what it finds odd in a file."""
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        advice = f"which needs the extra {extra!r}: pip install {name}"
        raise MissingExtraError(f"{reason}, {advice}") from error
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of tags that break the standard, and are not used
        yield module


def _by_name(name: str, dims: int) -> Format | None:
    folded = name.strip().casefold()
    found = next((f for f in FORMATS if f.dims == dims and folded.endswith(f.suffixes)), None)
    return found if found and not _PROSE.fullmatch(folded) else None


def _by_content(path: Path, dims: int) -> Format | None:
    signed = [each for each in FORMATS if each.dims == dims and each.signature]
    with suppress(OSError):
        if signed and path.is_file():
            with path.open("rb") as file:
                start = file.read(_SIGNATURE_BYTES)
            return next((f for f in signed if f.signature and f.signature.match(start)), None)
    return None


def format_of(path: Path, dims: int) -> Format | None:
    """A file's format by its first bytes, or else by its name."""
    return _by_content(path, dims) or _by_name(path.name, dims)


def has_input_suffix(name: str, dims: int) -> bool:
    """Whether a file is named like one input with so many axes."""
    return _by_name(name, dims) is not None


def is_input_file(path: Path, dims: int) -> bool:
    """Whether a file is such an input, by its name or else by its first bytes."""
    return bool(_by_name(path.name, dims) or _by_content(path, dims))


def dims_advice(files: Sequence[Path], dims: int) -> str:
    """The end of an error about these files, if another `--dims` or format would do for one."""
    for path in files:
        if others := {n: found for n in NOUNS if n != dims and (found := _by_name(path.name, n))}:
            uses = " or ".join(f"as {_one(other)} with --dims {other}" for other in others)
            shape = ""
            if size := next((found.size for found in others.values() if found.size), None):
                with suppress(TorchcapsError), reading(path):
                    shape = f", of shape {size(path)},"
            return f"; {path.name}{shape} is read {uses}"
        if suffix(path) in _FOREIGN and not _by_name(path.name, dims):
            kind = suffix(path)[1:].upper()
            return (
                f"; {path.name} is in the format {kind}, which is not read: save its values as NPY "
                "or CSV, or add the format with torchcaps.data.register_format"
            )
    return ""


def _one(dims: int) -> str:
    return f"{'an' if dims == 2 else 'a'} {NOUNS[dims]}"


def _format_to_try(path: Path, dims: int) -> Format:
    known = [each for each in FORMATS if each.dims == dims]
    found = next((each for each in known if each.folders and path.is_dir()), None)
    if found := found or format_of(path, dims):
        return found
    advice = dims_advice([path], dims)
    fallback = next((each for each in known if each.fallback), None)
    if advice or fallback is None:
        error = UnsupportedError if suffix(path) in _FOREIGN else UnreadableError
        raise error(f"{path} is not {_one(dims)} in a known format{advice}")
    return fallback


def checked_values(values: np.ndarray, where: object, dims: int) -> np.ndarray:
    """One input, if it is finite. In a volume NaN is background, as outside a masked brain."""
    if dims == 3 and values.dtype.kind == "f":
        missing = np.isnan(values)
        if missing.any() and not missing.all():
            values = np.where(missing, min(0, np.nanmin(values)), values)
    return axes.checked(values, where, dims)


def read_file(path: Path, request: Request) -> Sample:
    """The signal, image or volume in a file of any format, or the volume in a folder of slices."""
    try:
        with reading(path):
            if path.stat().st_size == 0 and path.is_file():
                raise TorchcapsError(f"{path} is an empty file")
            sample = _format_to_try(path, request.dims).read(path, request)
        limits.check_values(path, sample.values.shape[request.dims == 2 :], request.dims)
        values = checked_values(sample.values, path, request.dims)
    except UnsupportedError:
        raise
    except TorchcapsError as error:
        raise UnreadableError(str(error)) from error
    is_spaced = all(0 < side < np.inf for side in sample.spacing or ())
    spacing = sample.spacing if is_spaced else None
    return replace(sample, values=values, name=str(path), spacing=spacing)


def read_size(path: Path, request: Request) -> Shape:
    """The sizes that `read_file` would give after the channels, from the header if possible."""
    if size := _format_to_try(path, request.dims).size:
        with suppress(TorchcapsError), reading(path):  # `read_file` words the error
            return size(path)
    return read_file(path, request).values.shape[1:]
