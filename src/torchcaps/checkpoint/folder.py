"""Locking, replacing and deleting run folders."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from torchcaps import files
from torchcaps.checkpoint import layout
from torchcaps.errors import TorchcapsError

# The record comes last: while any other file is left, the folder is still known as a run.
_OWN_FILES = (layout.STATE, layout.WEIGHTS, layout.METRICS, layout.DIGESTS, layout.RECORD)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder and keeps other writers out. The lock ends with the process, however."""
    lock = FileLock(folder / ".lock", timeout=0)
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise TorchcapsError(f"{folder} is in use: another training writes to it") from None
    try:
        for name in _OWN_FILES:  # What a killed writer left half written.
            shutil.rmtree(files.scratch(folder / name), ignore_errors=True)
        yield
    finally:
        lock.release()


def holds_run(folder: Path) -> bool:
    """Whether the folder holds a run, of any format.

    Raises:
        TorchcapsError: Writing a run there would replace a file that belongs to none.
    """
    if os.path.lexists(folder) and not folder.is_dir():
        raise TorchcapsError(f"{folder} is a file, and a run needs a folder")
    present = [name for name in _OWN_FILES if os.path.lexists(folder / name)]
    if present and not _is_record(folder / layout.RECORD):
        raise TorchcapsError(
            f"{folder} holds {', '.join(present)} but is not a torchcaps run, or its "
            f"{layout.RECORD} is damaged. It is left alone: choose another folder."
        )
    return bool(present)


def _is_record(path: Path) -> bool:
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(record, dict) and {"format_version", "torchcaps_version"} <= record.keys()


def remove(folder: Path, *names: str) -> None:
    """Deletes the named files of a run, or all of them; never any other file."""
    for name in names or _OWN_FILES:
        with files.writing(folder / name):
            (folder / name).unlink(missing_ok=True)


def remove_report(folder: Path) -> None:
    """Deletes the report of a run that is being replaced, but no other page of that name."""
    path = folder / layout.REPORT
    page = path.read_bytes() if path.is_file() and not path.is_symlink() else b""
    if b" report</title>" in page and b"torchcaps" in page:
        remove(folder, layout.REPORT)


def staging(folder: Path) -> Path:
    """Where a run that is to replace the one in `folder` lives until it has weights."""
    return folder / ".replacement"


def holds_staged(folder: Path) -> bool:
    """Whether a staged run has a checkpoint to resume from."""
    return all((staging(folder) / name).exists() for name in (layout.RECORD, layout.STATE))


def discard_staged(folder: Path) -> None:
    shutil.rmtree(staging(folder), ignore_errors=True)


def adopt_staged(folder: Path) -> None:
    """Replaces the run by the staged one. At no moment does a record meet another run's weights."""
    remove_report(folder)
    remove(folder, *_OWN_FILES[:-1])
    for name in reversed(_OWN_FILES):
        if (staging(folder) / name).exists():
            with files.writing(folder / name):
                files.move(staging(folder) / name, folder / name)
    discard_staged(folder)
