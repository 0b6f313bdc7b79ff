"""The files of a run folder, each replaced whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from torchcaps.errors import TorchcapsError

FORMAT_VERSION = 1

RECORD = "run.json"
WEIGHTS = "model.safetensors"
METRICS = "metrics.jsonl"
STATE = "resume.safetensors"

# One key, because safetensors orders several at random and equal runs should be equal files.
_NOTES = "torchcaps"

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


def write_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> None:
    """Writes tensors, with JSON `notes` in the file's header."""
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    header = json.dumps({"format_version": FORMAT_VERSION, **notes})
    with replacing(path) as temporary:
        save_file(plain, temporary, {_NOTES: header})


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the notes of a file."""
    try:
        with safe_open(path, "pt") as file:
            notes = json.loads((file.metadata() or {}).get(_NOTES, '{"format_version": 1}'))
            check_version(path, notes)
            return {name: file.get_tensor(name) for name in file.keys()}, notes  # noqa: SIM118
    except OSError as error:
        raise TorchcapsError(f"{path} cannot be read: {error.strerror or error}") from error
    except (SafetensorError, json.JSONDecodeError) as error:
        raise TorchcapsError(f"{path} is damaged or cut short: {error}") from error


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TorchcapsError(f"{path} cannot be read: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        raise TorchcapsError(f"{path} is damaged, or is not UTF-8 text: {error}") from error


def check_version(path: Path, content: object) -> None:
    version = content.get("format_version") if isinstance(content, dict) else None
    if type(version) is not int or version < 1:
        raise TorchcapsError(f"{path} was not written by torchcaps: it has no format version")
    if version > FORMAT_VERSION:
        raise TorchcapsError(
            f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this "
            "torchcaps reads: upgrade torchcaps"
        )
