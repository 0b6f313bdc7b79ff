"""Cases that cannot be used: files that cannot be read, and labels that are missing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import numpy as np

from torchcaps.data.decoding import Decoder
from torchcaps.data.io.formats import UnreadableError
from torchcaps.data.labels import missing_marks
from torchcaps.data.manifest import Manifest, Manifests, Stack
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list, warn
from torchcaps.progress import ProgressBar

_MAX_LISTED = 2000  # characters


def _failures(manifest: Manifest, decoder: Decoder) -> dict[int, str]:
    """Why each file that fails cannot be decoded."""
    failures: dict[int, str] = {}
    if manifest.files and not isinstance(manifest.inputs, Stack):
        with ProgressBar(f"Checking {manifest.title}", len(manifest)) as bar:
            for index, file in enumerate(manifest.inputs):
                try:
                    decoder.sample(file)
                except UnreadableError as error:
                    failures[index] = str(error)
                bar.advance(1)
    return failures


def report(causes: Sequence[str], noun: str, *, skips: bool, any_sound: bool = True) -> None:
    """Name the inputs that cannot be read, if there are any: in a warning if they are skipped."""
    if not causes:
        return
    count = f"1 {noun}" if len(causes) == 1 else f"{len(causes):,} {noun}s"
    shown = max(1, sum(size <= _MAX_LISTED for size in accumulate(map(len, causes))))
    more = f"; and {len(causes) - shown:,} more" if len(causes) > shown else ""
    listed = "; ".join(causes[:shown]) + more
    if not any_sound:
        raise TorchcapsError(f"nothing can be read: {listed}")
    if not skips:
        advice = "--skip-damaged goes on without them"
        raise TorchcapsError(f"{count} cannot be read ({advice}): {listed}")
    warn(f"skipped {count} that cannot be read: {listed}")


def without_damaged(manifests: Manifests, decoder: Decoder) -> Manifests:
    """The manifests with only their sound files; one warning names the others."""
    sound, causes = Manifests(), list[str]()
    for split, manifest in manifests.items():
        failures = _failures(manifest, decoder)
        own = [*manifest.missing, *failures.values()]
        rows = [index for index in range(len(manifest)) if index not in failures]
        if not rows:
            report(own, decoder.request.noun, skips=True, any_sound=False)
        sound[split] = manifest.subset(rows) if failures else manifest
        causes += own
    report(causes, decoder.request.noun, skips=True)
    return sound


def without_unlabelled(manifests: Manifests, classes: Sequence[str]) -> Manifests:
    """The manifests without the cases that are labelled like `N/A`, unless that is a class."""
    names = {name for each in manifests.values() if each.labels for name in each.labels.names}
    marks, kept = missing_marks({*names, *classes}) - {*classes}, dict(manifests)
    for split, each in manifests.items() if marks else ():
        assert each.labels is not None
        values, is_mark = each.labels.values, np.isin(each.labels.names, list(marks))
        lacking = values[:, is_mark].any(axis=1) if each.labels.several else is_mark[values]
        if not lacking.any():
            continue
        own = format_list([name for name in each.labels.names if name in marks])
        cause = f"{each.where(int(lacking.argmax()))}: {own} is no label"
        if not lacking.all():
            kept[split] = each.subset(np.flatnonzero(~lacking).tolist())
        elif split != "train" and len(kept) > 1:
            del kept[split]
        else:
            raise TorchcapsError(f"{cause}, and there is no other")
        warn(f"{cause}; such cases are left out ({lacking.sum():,}). If it is a class, rename it")
    return kept


@contextmanager
def naming_damaged(manifests: Sequence[Manifest], decoder: Decoder) -> Iterator[None]:
    """Around decoding: only once a file has failed are all the others checked."""

    def refuse() -> None:
        causes = [c for m in manifests for c in (*m.missing, *_failures(m, decoder).values())]
        report(causes, decoder.request.noun, skips=False)

    if not decoder.request.skip_damaged and any(each.missing for each in manifests):
        refuse()
    try:
        yield
    except UnreadableError:
        refuse()
        raise
