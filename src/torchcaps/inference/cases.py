"""The labelled images that a run is scored on, and what they have to do with its training."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from torchcaps.checkpoint import Run, layout, sources
from torchcaps.checkpoint.digests import Digests, group_digests, image_digests, read_digests
from torchcaps.checkpoint.provenance import DataRecord, data_record
from torchcaps.checkpoint.record import read_record
from torchcaps.checkpoint.shipped import SHIPPED, is_shipped, run_folder
from torchcaps.data import Data, Split, load_data
from torchcaps.data_options import as_flags
from torchcaps.errors import TorchcapsError
from torchcaps.files import PathLike
from torchcaps.inference.scoring import preprocessing_of
from torchcaps.messages import notice, warn
from torchcaps.models import Classifier
from torchcaps.settings import without_none

_Load = Callable[..., Data]
_NAME_IT = "name the data with --data"

# For what holds of every such call, so that programs that turn warnings into errors go on.
_caution = logging.getLogger("torchcaps").warning


@dataclass(frozen=True, kw_only=True)
class Cases:
    """The test split of some data, or all of it.

    Attributes:
        data: The data, with the run's classes and preprocessing.
        split: The images to score.
        source: What `load_data` was given.
        options: The reading options that applied to it.
        facts: What is known of the images, under the keys of `evaluate`'s result.
    """

    data: Data
    split: Split
    source: Any
    options: dict[str, Any]
    facts: dict[str, Any]


def open_cases(
    run: PathLike | Classifier, source: Any = None, options: Mapping[str, Any] | None = None
) -> Cases:
    """Reads a run's own data as it did, or other data, and warns of what would spoil a score.

    Args:
        run: A run folder; or a model, of whose training nothing is known.
        source: Anything that `load_data` reads. By default the run's own data.
        options: Reading options of `load_data`. Those that are not None replace the run's.
    """
    given = without_none(options or {})
    if isinstance(run, Classifier):
        return _without_record(_loader(run, given), source, given)
    record = read_record(run)
    load, known = _loader(record, given), data_record(record)
    if is_shipped(name := record.path.name) and record.path == run_folder(name):
        if source is None:
            source = SHIPPED[name]
            notice("Data: %s; --data names any other.", source)
        known = None
    if known is None:
        return _without_record(load, source, given)
    find = _by_fingerprint if known.checksums is None else _by_checksums
    return find(record, known, load, source, given)


def _loader(run: Run | Classifier, given: Mapping[str, Any]) -> _Load:
    """`load_data` with the run's classes and preprocessing. What the user gave must apply."""
    settings = run.preprocessing if isinstance(run, Run) else preprocessing_of(run)
    read = partial(
        load_data, class_names=run.class_names, preprocessing=settings, multi_label=run.multi_label
    )

    def load(source: Any, **recorded: Any) -> Data:
        data = read(source, **{**recorded, **given})
        if unused := {key: given[key] for key in data.ignored_options if key in given}:
            raise TorchcapsError(f"{as_flags(unused)} does not apply to {data.source}")
        return data

    return load


def _without_record(load: _Load, source: Any, given: dict[str, Any]) -> Cases:
    if source is None:
        raise TorchcapsError(f"the model's training data is not on record: {_NAME_IT}")
    return _cases(load(source), source, given)


def _by_checksums(
    run: Run, known: DataRecord, load: _Load, source: Any, given: dict[str, Any]
) -> Cases:
    digests = read_digests(run.path)
    if digests is None:
        warn(f"{run.path} has lost its {layout.DIGESTS}, so it cannot know which images it saw")
    recorded = known.reading_options()
    if source is None:
        own = load if known.options is None else _loader(run, {})
        source = _own_source(run, known, partial(own, **recorded))
    elif sources.resolved(source) not in filter(None, known.places(run)):
        return _of_other_data(load, source, recorded, given, digests)
    data, used = known.as_divided(load(source, **recorded)), recorded | given
    differing = {key: value for key, value in given.items() if value != recorded.get(key)}
    if differing and known.options is not None:
        notice("Data: %s, but with %s, unlike in training.", data.source, as_flags(differing))
        return _cases(data, source, used, digests)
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
    return _cases(data, source, used, digests, changed=bool(changed))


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
    digests: Digests | None,
) -> Cases:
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
        _caution("The run's %s does not apply to %s.", as_flags(unused), data.source)
    for line in data.summary:
        notice("%s", line)
    return _cases(data, source, carried | given, digests)


def _by_fingerprint(
    run: Run, known: DataRecord, load: _Load, source: Any, given: dict[str, Any]
) -> Cases:
    """For a run that knows only its source as it was typed, and a hash of its training data."""
    older = f"{run.path} is of an older format, so it cannot know"
    if source is not None:
        _caution("%s by which options its data was read, or which images it saw.", older)
        return _cases(load(source), source, given)
    if sources.resolved(source := known.source) is None:
        raise _not_found(run, source)
    data, same = load(source), False
    with suppress(TorchcapsError):  # Such as a new class among the training images.
        same = known.is_ungrouped(data)
    if not same:
        warn(
            f"{older} where its data lies or by which options it was read, and {source} does not "
            "give its training images and labels: it is other data, has changed, or needs "
            "training's flags, such as --label-column"
        )
        return _cases(data, source, given, changed=True)
    notice("Data: %s, whose training images and labels are the run's.", source)
    _caution("%s by which options its data was read, or whether a test split has changed.", older)
    digests = {k: image_digests(split) for k, split in data.splits.items() if k != "test"}
    return _cases(data, source, given, digests)


def _cases(
    data: Data,
    source: Any,
    options: dict[str, Any],
    digests: Digests | None = None,
    *,
    changed: bool | None = None,
) -> Cases:
    split, unsplit = data.for_evaluation()
    seen = shared = None
    if digests is not None:
        seen, shared = _count_seen(split, digests, unsplit), _count_in_seen_groups(split, digests)
    if shared and shared != seen:
        warn(
            f"{shared:,} of the {len(split):,} scored images share a group with images that the "
            "run saw in training, so the figures may be too good"
        )
    # A generated set's images are drawn anew in training, so that none of them need be equal.
    unknown = unsplit and (seen is None or sources.is_generated(data.source))
    if unknown:
        _caution(
            "%s has no test split, so all of it is scored. If the model was trained on it, "
            "this includes training images.",
            data.source,
        )
    elif unsplit and not seen:
        notice("%s has no test split, so all of it is scored.", data.source)
    facts = {
        "split": "all" if data.test is None else "test",
        "may_include_training_images": bool(seen) or unknown,
        "training_image_count": seen,
        "training_group_image_count": shared,
        "data_changed": changed,
    }
    return Cases(data=data, split=split, source=source, options=options, facts=facts)


def _count_seen(split: Split, digests: Digests, unsplit: bool) -> int:
    """How many of the images equal one that trained the weights or helped to pick them."""
    images = image_digests(split)
    trained = np.isin(images, digests.get("train", []))
    seen = trained | np.isin(images, digests.get("validation", []))
    if count := int(seen.sum()):
        validated = count - int(trained.sum())
        some = f" ({validated:,} as validation images)" if validated else ""
        found = (
            f"{count:,} of the {len(split):,} scored images equal images that the run saw in "
            f"training{some}, so the figures are too good"
        )
        if unsplit:
            _caution("With no test split, what is scored includes training images: %s.", found)
        else:
            warn(f"{found}; the first is {split.name(int(seen.argmax()))}")
    return count


def _count_in_seen_groups(split: Split, digests: Digests) -> int | None:
    groups = group_digests(split)
    if groups is None or "groups" not in digests:
        return None
    return int(np.isin(groups, digests["groups"]).sum())
