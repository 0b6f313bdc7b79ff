"""Text for the terminal: results to standard output, everything else to standard error."""

import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.cells import cell_len

from torchcaps.errors import TorchcapsWarning
from torchcaps.messages import printable


def show(line: str = "") -> None:
    """Prints one line of a result, whatever the terminal's encoding."""
    print(encodable(printable(line)))


def encodable(text: str) -> str:
    """The text, with whatever standard output cannot encode spelled out."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def show_table(rows: Sequence[Sequence[object]]) -> None:
    """Prints aligned columns, never wrapped or cut; all but the first align to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        rest = (gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True))
        show("  ".join([row[0] + gaps[0], *rest]).rstrip())


def tell(message: object) -> None:
    """Prints a message that is not a result."""
    print("\n".join(map(printable, str(message).split("\n"))), file=sys.stderr, flush=True)


def is_later_process() -> bool:
    """Whether torchrun started this process, and another one speaks for it."""
    return "WORLD_SIZE" in os.environ and os.environ.get("RANK", "0") != "0"


@contextmanager
def stopping_politely(advice: str) -> Iterator[None]:
    """Treats SIGTERM like Ctrl-C, and says after either how to go on."""

    def terminate(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    former = signal.signal(signal.SIGTERM, terminate) if on_main_thread else None
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        if not is_later_process():
            tell(f"Stopped. {advice}")
        raise
    finally:
        if former is not None:
            signal.signal(signal.SIGTERM, former)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not is_later_process():
            tell("warning: " * (record.levelno >= logging.WARNING) + record.getMessage())


@contextmanager
def messages_shown() -> Iterator[None]:
    """Shows the library's notices and warnings as plain lines."""
    logger, handler = logging.getLogger("torchcaps"), _Notices()
    level, usual = logger.level, warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *details: object) -> None:
        if not issubclass(category, TorchcapsWarning):
            usual(message, category, *details)  # type: ignore[arg-type]
        elif not is_later_process():
            tell(f"warning: {message}")

    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    warnings.showwarning = show_warning  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = usual
        logger.removeHandler(handler)
        logger.setLevel(level)
