"""Finding and reading the labelled data that a run is scored on."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torchcaps.checkpoint import Run, layout, sources
from torchcaps.checkpoint.digests import OF_MODELS, Digests
from torchcaps.checkpoint.provenance import DataRecord, data_record, seen_by
from torchcaps.checkpoint.record import read_record
from torchcaps.checkpoint.shipped import SHIPPED, is_shipped, run_folder
from torchcaps.data import Data
from torchcaps.data.dataset import Grouping
from torchcaps.data.loading import read_data
from torchcaps.data_options import as_flags
from torchcaps.errors import TorchcapsError
from torchcaps.files import PathLike
from torchcaps.inference.scoring import preprocessing_of
from torchcaps.inference.unseen import Cases, SplitName, caution, choose_cases
from torchcaps.messages import notice, warn
from torchcaps.models import Classifier
from torchcaps.settings import checked, without_none

_Load = Callable[..., Data]
_NAME_IT = "name the data with --data"


@dataclass(frozen=True)
class _Found:
    """Data; what `load_data` was given for it; and whether it differs, if it is the run's own."""

    data: Data
    source: Any
    options: dict[str, Any]
    changed: bool | None = None


def open_cases(
    run: PathLike | Classifier,
    source: Any = None,
    options: Mapping[str, Any] | None = None,
    split: SplitName | None = None,
) -> Cases:
    """Reads a run's own data as it did, or other data, and chooses the cases to score.

    Args:
        run: A run folder, or a model.
        source: Anything that `load_data` reads. By default the run's own data.
        options: Reading options of `load_data`. Those that are not None replace the run's.
        split: As for `evaluate`.
    """
    given, split = without_none(options or {}), checked("split", SplitName | None, split)
    digests: Digests | None
    if isinstance(run, Classifier):
        found, digests = _without_record(_loader(run, given), source, given), OF_MODELS.get(run)
    else:
        record = read_record(run)
        found = _find(record, source, given)
        digests = seen_by(record, found.data, found.options)
        if digests is None and record.training:
            caution("%s has no %s, so it cannot know which cases it saw.", run, layout.DIGESTS)
    return choose_cases(
        found.data,
        digests,
        split,
        source=found.source,
        options=found.options,
        changed=found.changed,
    )


def _find(run: Run, source: Any, given: dict[str, Any]) -> _Found:
    load, known = _loader(run, given), data_record(run)
    if is_shipped(name := run.path.name) and run.path == run_folder(name):
        if source is None:
            source = SHIPPED[name]
            notice("Data: %s; --data names any other.", source)
        known = None
    if known is None:
        return _without_record(load, source, given)
    find = _by_fingerprint if known.checksums is None else _by_checksums
    return find(run, known, load, source, given)


def _loader(run: Run | Classifier, given: Mapping[str, Any]) -> _Load:
    """`load_data` with the run's classes and preprocessing. What the user gave must apply."""
    settings = run.preprocessing if isinstance(run, Run) else preprocessing_of(run)
    fixed: dict[str, Any] = {"class_names": run.class_names, "multi_label": run.multi_label}

    def load(source: Any, grouping: Grouping = "found", **recorded: Any) -> Data:
        data = read_data(source, grouping, preprocessing=settings, **fixed, **{**recorded, **given})
        if unused := {key: given[key] for key in data.ignored_options if key in given}:
            raise TorchcapsError(f"{as_flags(unused)} does not apply to {data.source}")
        return data

    return load


def _without_record(load: _Load, source: Any, given: dict[str, Any]) -> _Found:
    if source is None:
        raise TorchcapsError(f"the model's training data is not on record: {_NAME_IT}")
    return _Found(load(source), source, given)


def _by_checksums(
    run: Run, known: DataRecord, load: _Load, source: Any, given: dict[str, Any]
) -> _Found:
    recorded = known.reading_options()
    if source is None:
        own = load if known.options is None else _loader(run, {})
        source = _own_source(run, known, partial(own, grouping=known.grouping, **recorded))
    elif sources.resolved(source) not in filter(None, known.places(run)):
        return _of_other_data(load, source, recorded, given)
    data, used = known.as_divided(load(source, known.grouping, **recorded)), recorded | given
    differing = {key: value for key, value in given.items() if value != recorded.get(key)}
    if differing and known.options is not None:
        notice("Data: %s, but with %s, unlike in training.", data.source, as_flags(differing))
        return _Found(data, source, used)
    changed = known.changed_splits(data, source)
    if not changed:
        notice(
            "Data: %s, as in training%s.", data.source, f", with {as_flags(used)}" if used else ""
        )
    elif known.options is not None:
        warn(f"{data.source} has changed since training, in its {' and '.join(changed)} data")
    else:
        warn(
            f"{run.path} was trained on data loaded in Python, so it cannot know how that was "
            f"read, and {data.source} gives other {' and '.join(changed)} data"
        )
    if known.grouping == "named" and known.fold is None:  # The data may state more than it knew.
        data = load(source, **recorded)
    return _Found(data, source, used, bool(changed))


def _own_source(run: Run, known: DataRecord, load: _Load) -> Any:
    """Where the data was; or, if the run has moved, the very same data at the same way from it."""
    former, beside = known.places(run)
    title = (known.location or {}).get("path", known.source)
    if beside not in (None, former):
        with suppress(TorchcapsError):  # It may be other data of the same name.
            if not known.changed_splits(known.as_divided(load(beside)), beside):
                return beside
    if former is None:
        raise _not_found(run, title, f", and {beside} holds other data" if beside else "")
    if known.options is None:
        data = known.as_divided(load(former))
        changed = known.changed_splits(data, former)
        if "test" in changed or (changed and data.test is None):
            raise TorchcapsError(
                f"{run.path} was trained on data loaded in Python, which {title} does not "
                f"give by itself: {_NAME_IT}, and its options, such as --label-column"
            )
    return known.source if sources.resolved(known.source) == former else former


def _not_found(run: Run, title: str, more: str = "") -> TorchcapsError:
    return TorchcapsError(
        f"{run.path} was trained on {title!r}, which is no file or folder here{more}: {_NAME_IT}"
    )


def _of_other_data(
    load: _Load,
    source: Any,
    recorded: Mapping[str, Any],
    given: dict[str, Any],
) -> _Found:
    """A table must have the run's column of labels; damaged pictures are not skipped unasked."""
    left_out = {"skip_damaged", *given}
    carried = {k: v for k, v in recorded.items() if k not in left_out}
    if isinstance(source, Data):
        carried = {}
    try:
        data = load(source, **carried)
    except TorchcapsError as error:
        if not carried:
            raise
        raise TorchcapsError(
            f"{error} (read with the run's {as_flags(carried)}; give a flag to replace its value)"
        ) from error
    unused = {key: carried.pop(key) for key in data.ignored_options if key in carried}
    if carried:
        notice("%s is read with the run's %s.", data.source, as_flags(carried))
    if unused:
        caution("The run's %s does not apply to %s.", as_flags(unused), data.source)
    for line in data.summary:
        notice("%s", line)
    return _Found(data, source, carried | given)


def _by_fingerprint(
    run: Run, known: DataRecord, load: _Load, source: Any, given: dict[str, Any]
) -> _Found:
    """For a run that knows only its source as it was typed, and a hash of its training data."""
    older = f"{run.path} is of an older format, so it cannot know"
    if source is not None:
        caution("%s by which options its data was read.", older)
        return _Found(load(source), source, given)
    if sources.resolved(source := known.source) is None:
        raise _not_found(run, source)
    if known.as_trained(data := load(source)) is None:
        warn(
            f"{older} where its data lies or by which options it was read, and {source} does not "
            "give its training images and labels: it is other data, has changed, or needs "
            "training's flags, such as --label-column"
        )
        return _Found(data, source, given, changed=True)
    notice("Data: %s, whose training images and labels are the run's.", source)
    caution("%s by which options its data was read, or whether a test split has changed.", older)
    return _Found(data, source, given)
