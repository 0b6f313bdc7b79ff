"""Notices, warnings and the wording that errors share."""

import difflib
import logging
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from torchcaps.errors import TorchcapsError, TorchcapsWarning

notice = logging.getLogger("torchcaps").info

NOUNS = {1: "signal", 2: "image", 3: "volume"}  # One input, by its number of axes.
_REORDERING = {chr(code) for code in (*range(0x202A, 0x202F), *range(0x2066, 0x206A))}


def printable(text: object) -> str:
    """The text with control characters spelled out, so that a name cannot steer the terminal."""
    return "".join(
        ascii(letter)[1:-1]
        if unicodedata.category(letter) in ("Cc", "Cs", "Zl", "Zp") or letter in _REORDERING
        else letter
        for letter in str(text)
    )


def warn(message: str) -> None:
    """Issue a `TorchcapsWarning`."""
    warnings.warn(message, TorchcapsWarning, stacklevel=2)


def format_list(items: Sequence[object], limit: int = 5) -> str:
    """List the first few items and count the rest."""
    shown = ", ".join(repr(str(item)[:200]) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def unknown(what: str, name: str, known: Iterable[str]) -> TorchcapsError:
    """The error for a name that is not among the known ones."""
    names = list(known)
    close = difflib.get_close_matches(name, names, n=1, cutoff=0.7)
    hint = f"did you mean {close[0]!r}?" if close else f"expected one of {', '.join(names)}"
    return TorchcapsError(f"unknown {what} {name!r}: {hint}")


@contextmanager
def reading(where: object) -> Iterator[None]:
    """Turn whatever a library raises on a missing or damaged file into an error that names it."""
    try:
        yield
    except (TorchcapsError, MemoryError, Warning):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise TorchcapsError(f"{where} cannot be read: {error.strerror}") from error
        cause = " ".join(str(error).split())
        raise TorchcapsError(f"{where} is damaged or cut short: {cause}") from error
