"""`load_data`: source, manifests, preprocessing, and splits that share their classes."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from numbers import Integral
from typing import Any

import numpy as np

from torchcaps.data import groups, labels
from torchcaps.data.cache import PatientDecoder, Store
from torchcaps.data.damage import naming_damaged, without_damaged
from torchcaps.data.dataset import Data, Grouping, Identities, Split
from torchcaps.data.fitting import Survey, common_background
from torchcaps.data.listing import SPLITS, suffix
from torchcaps.data.manifest import Drawing, Layers, Manifest, Stack, rows_per_chunk
from torchcaps.data.preprocessing import Preprocessing
from torchcaps.data.request import Request
from torchcaps.data.sample import BYTE, UNIT, Sample, Shape
from torchcaps.data.sources.opening import by_split_name, describe, open_source
from torchcaps.data.transforms.intensity import as_unit
from torchcaps.data_options import ABOUT, DataOptions, ReadingOptions
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list, printable
from torchcaps.tasks import Task, task_for

_SPECIAL = {name for name in ReadingOptions.names() if ABOUT[name]["applies_to"]}
_SIZES = (
    "one length with --dims 1",
    "a side or (height, width), or with --dims 3 three sides",
    "a side or (depth, height, width) with --dims 3",
)


def load_data(
    source: Any,
    *,
    class_names: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
    **options: Any,
) -> Data:
    """Read labelled images, signals or volumes.

    The classes and the preprocessing come from the training split alone, unless they are given.
    An option that does not apply to the source is an error. With both `class_names` and
    `preprocessing` it may be a run's, for other data, and is only listed in `ignored_options`.

    The cases of one stated group or patient, and copies, are one group. A group that two of the
    source's splits share leaves the training side. `groups=False` turns all of that off.

    Args:
        source: A path; `"mnist-sample"`, `"mnist"`, `"fashion-mnist"` or `"cifar10"`; a pair
            (images, labels) or a triple (images, labels, groups); a torch `Dataset` of
            (image, label); a `Data`; or a dict of these with
            the keys `train`, `validation` and `test`. An existing path wins over a name.
            `"multimnist"` and `"generated-affnist"` are made from MNIST, or from the copy that
            follows a colon, as in `"multimnist:mnist-sample"`.
        class_names: A run's classes. Labels are matched to them by name.
        preprocessing: A run's, in place of `dims`, `image_size`, `fit` and `pixel_range`.
        **options: Any of the `DataOptions`, such as `dims=1` or `label_column="diagnosis"`.

    Raises:
        TorchcapsError: The source is missing, damaged or ambiguous, or has an unknown label.

    Examples:
        >>> images = np.zeros((3, 16, 24), np.uint8)
        >>> data = load_data((images, [10, 2, 10]))
        >>> data.class_names, data.train.labels.tolist(), data.preprocessing.shape
        (('2', '10'), [1, 0, 1], (1, 16, 24))
    """
    return read_data(source, class_names=class_names, preprocessing=preprocessing, **options)


def read_data(
    source: Any,
    grouping: Grouping = "found",
    /,
    *,
    class_names: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
    **options: Any,
) -> Data:
    """`load_data`, with only the groups that count for a stored run."""
    asked = DataOptions.of(options)
    first = next(iter(by_split_name(source).values())) if isinstance(source, Mapping) else source
    earlier = first.preprocessing if isinstance(first, Data) else None
    request = _request(asked, class_names, preprocessing, earlier)
    if asked.groups is False:
        grouping = "none"
    elif isinstance(first, Data) and not asked.groups and grouping == "found":
        grouping = "found" if first.grouping == "pending" else first.grouping
    if grouping != "found" and not (request.group_column or request.group_folders):
        request = replace(request, groups=False)
    if earlier is not None:  # its values are scaled already
        if request.pixel_range not in (None, earlier.pixel_range):
            _refuse(["pixel_range"], first, request)
        shape = (earlier.shape[0], *(request.image_size or earlier.shape[1:]))
        preprocessing = preprocessing or replace(earlier, shape=shape, fit=asked.fit or earlier.fit)
    if isinstance(source, Data) and _is_ready(source, request, preprocessing):
        _refuse(_unused(request, []), source, request)
        if source.grouping == grouping:
            return source
        if grouping == "named":
            source = replace(source, **{n: _as_stated(each) for n, each in source.splits.items()})
        return _grouped(source, grouping, request)

    found, decoder = open_source(source, request), PatientDecoder(request)
    manifests = {name: found[name] for name in SPLITS if name in found}
    # With a run's settings the caller is probably evaluating, and may never read the rest.
    needed = ["test"] if request.from_run and "test" in manifests else list(manifests)
    ignored = _unused(request, [manifests[name] for name in needed])
    _refuse(ignored, source, request)
    if request.skip_damaged:
        manifests = without_damaged(manifests, decoder)
    leading, notes = manifests[needed[0]], list[str]()
    assert leading.labels is not None
    classes = request.class_names or labels.class_list(leading.labels, leading.title)
    task = task_for(leading.labels.several if asked.multi_label is None else asked.multi_label)

    with naming_damaged([manifests[name] for name in needed], decoder):
        settings = preprocessing
        if settings is None:
            survey = Survey(leading, decoder)
            settings = survey.fit()
            notes = [*survey.notes, *notes]
            if not survey.ranges and request.pixel_range not in (None, BYTE):
                _refuse(["pixel_range"], source, request)
        splits = {
            name: _split(
                Store(each, settings, decoder),
                classes,
                task,
                _loaded(source, name),
                is_late=name not in needed,
            )
            for name, each in manifests.items()
        }
        for name in needed:  # a mistake in any label or file shows now, and not after training
            len(splits[name])
        for name in needed:
            splits[name].images(slice(0))
    decoder.caveats.warn()
    if preprocessing is None and settings.dims == 2:
        count = min(len(split := splits[needed[0]]), 500, 8 * rows_per_chunk(settings.shape))
        images = split.images(np.linspace(0, len(split) - 1, count).astype(np.int64))
        settings = replace(settings, background=common_background(images.numpy()))
    lines = [*(line for each in manifests.values() for line in each.notes), *decoder.notes, *notes]
    data = Data(
        train=splits.get("train"),
        validation=splits.get("validation"),
        test=splits.get("test"),
        class_names=classes,
        multi_label=task.multi_label,
        preprocessing=settings,
        source=describe(source),
        summary=tuple(dict.fromkeys(map(printable, lines))),
        ignored_options=tuple(ignored),
    )
    return _grouped(data, grouping, request)


def _grouped(data: Data, grouping: Grouping, request: Request) -> Data:
    if grouping == "none":
        return data.without_groups()
    if grouping == "named":
        return replace(data, grouping=grouping)
    data = replace(data, grouping="pending")
    if request.from_run:  # whoever scores it knows better which cases to leave out
        return groups.with_groups(data, ["test"] if data.test else list(data.splits))
    try:
        return groups.separated(data)
    except groups.SharedCopiesError as error:  # it can still be looked at; training refuses it
        logging.getLogger("torchcaps").warning("%s.", error)
        return groups.with_groups(data, list(data.splits))


def _as_stated(split: Split) -> Any:
    if split.groups is None:
        return split
    stated = split.identities.group
    return replace(split, groups=stated if (stated != "").all() else None)


def _loaded(source: Any, name: str) -> Split | None:
    """The split that is being converted again, if it was loaded before."""
    source = by_split_name(source)[name] if isinstance(source, Mapping) else source
    if not isinstance(source, Data):
        return None
    return source.splits.get(name) or next(iter(source.splits.values()))


def _request(
    asked: DataOptions,
    class_names: Sequence[str] | None,
    run: Preprocessing | None,
    earlier: Preprocessing | None,
) -> Request:
    """The options in their usual forms, if they agree with each other and with the run's."""
    dims: Any = asked.dims
    if dims is not None and (not isinstance(dims, Integral) or dims not in (1, 2, 3)):
        raise TorchcapsError(f"dims must be 1 (signals), 2 (images) or 3 (volumes), not {dims!r}")
    for what, fixed in ("the run's preprocessing", run), ("the loaded data", earlier):
        if fixed and (dims := dims or fixed.dims) != fixed.dims:
            raise TorchcapsError(f"dims is {dims}, but {what} has {fixed.dims}")
    dims = int(dims or 2)
    size = _checked_size(asked.image_size, dims)
    scale = None if asked.pixel_range is None else tuple(asked.pixel_range)
    if dims == 1 and scale is not None:
        raise TorchcapsError("pixel_range does not apply to signals, which are standardised")
    given: dict[str, Any] = asked.given()
    given |= {"dims": dims, "image_size": size, "pixel_range": scale}
    settled: dict[str, Any] = {}
    if run:
        settled = {"image_size": run.shape[1:], "fit": run.fit, "pixel_range": run.pixel_range}
    if fixed := run or earlier:  # loaded volumes have lost their millimetres and intensities
        settled["intensity"] = "case" if fixed.per_scan else "set"
        if asked.spacing and not (fixed.spacing and np.allclose(asked.spacing, fixed.spacing)):
            settled["spacing"] = fixed.spacing
    for name, value in settled.items():
        if given.get(name) not in (None, value):
            raise TorchcapsError(
                f"{name} is {given[name]}, but the run's preprocessing has {value}"
            )
    return Request(
        **given,
        shape=run.shape if run else size and (1, *size),
        class_names=None if class_names is None else _checked_classes(class_names),
        from_run=class_names is not None and run is not None,
    )


def _checked_size(size: Any, dims: int) -> Shape | None:
    if size is None:
        return None
    sides = tuple(size) if isinstance(size, tuple | list) else (size,) * dims
    if len(sides) != dims or not all(isinstance(n, Integral) and int(n) > 0 for n in sides):
        raise TorchcapsError(f"image_size must be {_SIZES[dims - 1]}, not {size!r}")
    return tuple(map(int, sides))


def _checked_classes(names: Sequence[str]) -> tuple[str, ...]:
    classes = tuple(map(str, names))
    if isinstance(names, str) or not 0 < len(set(map(labels.clean_name, classes))) == len(classes):
        raise TorchcapsError(
            f"class_names must be a list of different names, not {format_list(classes)}"
        )
    return classes


def _is_ready(data: Data, request: Request, preprocessing: Preprocessing | None) -> bool:
    return (
        request.class_names in (None, data.class_names)
        and request.multi_label in (None, data.multi_label)
        and preprocessing == data.preprocessing
    )


def _unused(request: Request, manifests: Sequence[Manifest]) -> list[str]:
    """The options that were set, and that only other sources than these have a use for."""
    used = {name for each in manifests for name in each.used_options}
    if manifests and manifests[0].groups is None:
        used -= {"group_column", "group_folders"}
    if any(_has_open_layout(each) for each in manifests):
        used.add("channels_last")
    given = request.given().items()
    asked = [name for name, value in given if value is not False or name == "channels_last"]
    return [name for name in asked if name in _SPECIAL and name not in used]


def _has_open_layout(manifest: Manifest) -> bool:
    if isinstance(manifest.inputs, Stack):
        return manifest.inputs.scale is None
    return any(suffix(file) == ".npy" for file in manifest.files)


def _refuse(unused: Sequence[str], source: Any, request: Request) -> None:
    if unused and not request.from_run:
        what = "data that is already loaded" if isinstance(source, Data) else describe(source)
        purpose = ABOUT[unused[0]]["applies_to"]
        raise TorchcapsError(f"{unused[0]} does not apply to {what}: it is for {purpose}")


def _split(
    store: Store, classes: tuple[str, ...], task: Task, before: Split | None, *, is_late: bool
) -> Split:
    """A split that `is_late` is only checked and decoded if it is ever read."""
    manifest, found = store.manifest, store.manifest.labels
    assert found is not None

    @cache
    def reader() -> Callable[[np.ndarray], np.ndarray]:
        if not is_late:
            return store.reader()
        with naming_damaged([manifest], store.decoder):
            read = store.reader()
        store.decoder.caveats.warn()
        return read

    @cache
    def identities() -> Identities:
        stored, blank = reader(), np.full(len(manifest), "")
        if before is not None:
            return groups.identify(stored, store.settings.shape, *before.identities.names)
        names = manifest.groups, store.patients or None, manifest.hints
        stated = (blank if each is None else each for each in names)
        return groups.identify(stored, store.settings.shape, *stated)

    return Split(
        task,
        store.settings.shape,
        cache(partial(labels.encode, found, classes, task, manifest.where)),
        lambda rows: reader()(rows),
        manifest.name,
        identities,
        manifest.groups,
        manifest.draw and _drawing(manifest.draw, found.names, classes, store.settings),
    )


def _drawing(
    draw: Drawing, names: Sequence[str], classes: Sequence[str], settings: Preprocessing
) -> Drawing:
    """A generated split's fresh draws, with the classes and the shape of its stored images."""
    places = labels.class_places(names, classes)

    def converted(rows: np.ndarray, seed: int) -> Layers:
        images, objects = draw(rows, seed)
        if images.shape[2:] != settings.shape:
            scale = BYTE if images.dtype == np.uint8 else UNIT
            flat = images.reshape(-1, *images.shape[2:])
            fitted = [as_unit(settings.apply(Sample(each, scale=scale)).values) for each in flat]
            images = np.array(fitted).reshape(*objects.shape, *settings.shape)
        return Layers(as_unit(images), places[objects])

    return converted
