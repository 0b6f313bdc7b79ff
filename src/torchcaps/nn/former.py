"""The defaults that stored runs were built with.

A run holds no code, and a user's function leaves it to the layers to choose their defaults. So the
layers ask here whether they are being built for a run from before those changed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_in_force = ContextVar("former_defaults", default=False)


def has_former_defaults() -> bool:
    return _in_force.get()


@contextmanager
def former_defaults(wanted: bool) -> Iterator[None]:
    """They also hold for a built-in network that the user's function makes."""
    token = _in_force.set(wanted or _in_force.get())
    try:
        yield
    finally:
        _in_force.reset(token)
