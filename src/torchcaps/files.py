"""Writing a file whole or not at all, with errors that name it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from torchcaps.errors import TorchcapsError

PathLike = str | os.PathLike[str]


def scratch(path: Path) -> Path:
    """Where a file is written first. A folder, as safetensors adds temporary files of its own."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write, such as a full disk, into an error that names the file."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise TorchcapsError(f"cannot write {path}: {cause}") from error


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
            temporary.replace(path)
        finally:
            shutil.rmtree(temporary.parent, ignore_errors=True)
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder.
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TorchcapsError(f"{path} cannot be read: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise TorchcapsError(f"{path} is damaged, or is not UTF-8 text: {error}") from error
