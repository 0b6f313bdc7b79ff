"""What reading files has to say: errors that name the file, and one warning for each kind."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list, warn

FIRST_FRAME = "of several frames or pages, only the first is used (--dims 3 reads volumes)"
TOP_BITS = "of more than 8 bits a colour, only the highest 8 are used"

_remarks: ContextVar[dict[str, dict[str, None]] | None] = ContextVar("remarks", default=None)


@contextmanager
def gathering_remarks() -> Iterator[None]:
    """Turn the remarks on all files read inside into one warning for each kind, at the end.

    Where these are nested, the outermost one speaks.
    """
    if _remarks.get() is not None:
        yield
        return
    gathered: dict[str, dict[str, None]] = {}
    token = _remarks.set(gathered)
    try:
        yield
    finally:
        _remarks.reset(token)
    for what, places in gathered.items():
        warn(f"{what}: {format_list(list(places), 3)}")


def remark(what: str, where: object) -> None:
    """Say what was discarded or assumed in reading one file."""
    with gathering_remarks():
        gathered = _remarks.get()
        assert gathered is not None
        gathered.setdefault(what, {})[str(where)] = None


@contextmanager
def decoding(path: object) -> Iterator[None]:
    """Turn whatever a library raises on a damaged file into an error that names the file."""
    try:
        yield
    except (TorchcapsError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise TorchcapsError(f"{path} cannot be read: {error.strerror}") from error
        cause = " ".join(str(error).split())
        raise TorchcapsError(f"{path} is damaged or cut short: {cause}") from error
