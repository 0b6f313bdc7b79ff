"""Pictures that cannot be read: all named at once, or left out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torchcaps.data.medical import MissingExtraError
from torchcaps.data.parts import PictureSplit, RawSplit
from torchcaps.errors import TorchcapsError
from torchcaps.messages import warn
from torchcaps.progress import ProgressBar


def _failures(raw: RawSplit) -> dict[int, str]:
    """Why each picture that fails cannot be decoded."""
    failures: dict[int, str] = {}
    if isinstance(raw, PictureSplit) and raw.files:
        with ProgressBar(f"Checking {raw.title}", len(raw)) as bar:
            for index in range(len(raw)):
                try:
                    raw.pixels(index)
                except MissingExtraError:
                    raise
                except TorchcapsError as error:
                    failures[index] = str(error)
                bar.advance(1)
    return failures


def listed(causes: Sequence[str], limit: int = 20) -> str:
    """The causes in one sentence; the first of them, if they are many."""
    more = f"; and {len(causes) - limit:,} more" if len(causes) > limit else ""
    return "; ".join(causes[:limit]) + more


def _noun(raws: Sequence[RawSplit]) -> str:
    return next((raw.noun for raw in raws if isinstance(raw, PictureSplit)), "picture")


def _count(causes: Sequence[str], noun: str) -> str:
    return f"1 {noun}" if len(causes) == 1 else f"{len(causes):,} {noun}s"


def warn_skipped(causes: Sequence[str], noun: str) -> None:
    """Name the files that were left out."""
    warn(f"skipped {_count(causes, noun)} that cannot be read: {listed(causes)}")


def unreadable(causes: Sequence[str], noun: str) -> TorchcapsError:
    """The error for all these files at once."""
    return TorchcapsError(
        f"{_count(causes, noun)} cannot be read (--skip-damaged goes on without them): "
        f"{listed(causes)}"
    )


def without_damaged(raws: Sequence[RawSplit]) -> list[RawSplit]:
    """The splits with only their sound pictures; one warning names the others."""
    sound: list[RawSplit] = []
    causes: list[str] = []
    for raw in raws:
        failures = _failures(raw)
        if len(failures) == len(raw):
            raise TorchcapsError(
                f"{raw.title} has no sound {_noun([raw])}: {listed([*failures.values()])}"
            )
        causes += [*raw.unreadable, *failures.values()]
        if failures and isinstance(raw, PictureSplit):
            raw = raw.subset([index for index in range(len(raw)) if index not in failures])
        sound.append(raw)
    if causes:
        warn_skipped(causes, _noun(raws))
    return sound


def refuse_damaged(raws: Sequence[RawSplit]) -> None:
    """Name every picture of these splits that is missing or damaged, if there is one."""
    if causes := [cause for raw in raws for cause in (*raw.unreadable, *_failures(raw).values())]:
        raise unreadable(causes, _noun(raws))


@contextmanager
def naming_damaged(raws: Sequence[RawSplit]) -> Iterator[None]:
    """Around decoding: only once a picture has failed are all the others checked."""
    if any(raw.unreadable for raw in raws):
        refuse_damaged(raws)
    try:
        yield
    except TorchcapsError as error:
        if any(str(file) in str(error) for raw in raws for file in raw.files):
            refuse_damaged(raws)
        raise
