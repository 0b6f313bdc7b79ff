"""The record of how a source was read, which readers add to while `load_data` runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from torchcaps.messages import notice, printable


@dataclass
class Summary:
    """Lines for `Data.summary`, and the keywords of `load_data` that some reader had a use for."""

    lines: list[str] = field(default_factory=list)
    used_options: set[str] = field(default_factory=set)


_current: ContextVar[Summary | None] = ContextVar("summary", default=None)


@contextmanager
def recording() -> Iterator[Summary]:
    """Collect what `note` and `mark_used` are told."""
    summary = Summary()
    token = _current.set(summary)
    try:
        yield summary
    finally:
        _current.reset(token)


def note(line: str) -> None:
    """Add a line, once. For a split that is opened after `load_data` has returned, log it."""
    summary, line = _current.get(), printable(line)
    if summary is None:
        notice("%s", line)
    elif line not in summary.lines:
        summary.lines.append(line)


def mark_used(*options: str) -> None:
    """Say that these keywords of `load_data` apply to the source."""
    if summary := _current.get():
        summary.used_options.update(options)
