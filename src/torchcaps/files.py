"""Writing a file whole or not at all, with errors that name it."""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from torchcaps.errors import TorchcapsError
from torchcaps.messages import reading

PathLike = str | os.PathLike[str]

_WAITS = (0.01, 0.03, 0.1, 0.3, 1, 2, 4)  # Seconds.


def scratch(path: Path) -> Path:
    """Where a file is written first. A folder, as safetensors adds temporary files of its own."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write, such as a full disk, into an error that names the file."""
    try:
        yield
    except BrokenPipeError:  # Not a failure: the reader has seen enough.
        raise
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise TorchcapsError(f"cannot write {path}: {cause}") from error


def move(source: Path, target: Path) -> None:
    """`Path.replace`, which Windows refuses for as long as a virus scanner reads either file."""
    for seconds in _WAITS if sys.platform == "win32" else ():
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(seconds)
    source.replace(target)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which reaches the disk and then takes the place of `path`."""
    temporary = scratch(path) / path.name
    with writing(path):
        try:
            temporary.parent.mkdir(exist_ok=True)
            temporary.touch()
            mode = temporary.stat().st_mode
            yield temporary
            with suppress(OSError):  # safetensors leaves a file that only its owner can read.
                temporary.chmod(mode)
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            move(temporary, path)
        finally:
            shutil.rmtree(temporary.parent, ignore_errors=True)
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder.
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def is_stream(path: Path) -> bool:
    """Whether this is a device, a pipe or standard output, which cannot be replaced."""
    return is_standard_output(path) or (path.exists() and not (path.is_file() or path.is_dir()))


def is_standard_output(path: Path) -> bool:
    with suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(1))
    return False


def check_output(path: Path, kind: str, is_kind: Callable[[Path], bool]) -> None:
    """Refuses, before the work is done, a path that `output` could not or should not write.

    A slip must not destroy weights or data, so only a file of the same `kind` is replaced.
    """
    with writing(path):
        target = Path(os.path.realpath(path))
        folder = next((parent for parent in target.parents if parent.exists()), target)
        if path.is_dir():
            raise TorchcapsError(f"{path} is a folder: name a file")
        if is_stream(path) or target.is_symlink():
            raise TorchcapsError(f"{path} is a device, a pipe or a loop of links: name a file")
        if target.exists() and not is_kind(target):
            raise TorchcapsError(f"{path} exists and is not {kind}: choose another name")
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise TorchcapsError(f"cannot write {path}: {folder} is not a folder that is writable")


@contextmanager
def output(path: Path) -> Iterator[Path]:
    """`replacing` for a file that the user named: its folder is made, and a link is followed."""
    target = Path(os.path.realpath(path)) if path.is_symlink() else path
    with writing(path):
        target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as temporary:
        yield temporary


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def read_text(path: Path) -> str:
    with reading(path):
        return path.read_text(encoding="utf-8-sig")
