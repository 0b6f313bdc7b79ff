"""Notices, warnings, progress bars and the wording that errors share."""

import logging
import time
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from torchcaps.errors import TorchcapsError, TorchcapsWarning

notice = logging.getLogger("torchcaps").info


def warn(message: str) -> None:
    """Issue a `TorchcapsWarning`."""
    warnings.warn(message, TorchcapsWarning, stacklevel=2)


def some(items: Sequence[object], most: int = 5) -> str:
    """List the first few items and count the rest."""
    shown = ", ".join(repr(str(item)[:200]) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


@contextmanager
def reading(where: object) -> Iterator[None]:
    """Turn the failures of opening and unpacking a file into errors that name it."""
    try:
        yield
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        if isinstance(error, OSError) and error.strerror:
            raise TorchcapsError(f"{where} cannot be read: {error.strerror}") from error
        raise TorchcapsError(f"{where} is damaged or cut short: {error}") from error


@contextmanager
def progress(title: str, total: int, *, delay: float = 1.0) -> Iterator[Callable[..., None]]:
    """Yield a function that advances a bar on standard error, shown after `delay` seconds."""
    console = Console(stderr=True)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    task = bar.add_task(title, total=total or None)
    due = time.monotonic() + delay

    def advance(count: int, new_total: int = 0) -> None:
        bar.update(task, advance=count, total=new_total or None)
        if time.monotonic() >= due:
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
