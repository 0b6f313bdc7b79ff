"""`load_data`: from any source to splits that share their classes and their preprocessing."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from numbers import Integral
from typing import Any

import numpy as np

from torchcaps.data import labels as labelling
from torchcaps.data.damage import naming_damaged, refuse_damaged, without_damaged
from torchcaps.data.fitting import fit_image
from torchcaps.data.listing import SPLITS
from torchcaps.data.parts import Drawing, Layers, RawSplit, ReadOptions, rows_per_chunk
from torchcaps.data.pixels import BYTE, Range, Shape, as_unit
from torchcaps.data.preprocessing import Preprocessing, common_background
from torchcaps.data.readers import describe, open_source
from torchcaps.data.remarks import gathering_remarks
from torchcaps.data.splits import Data, Split
from torchcaps.data.storage import store
from torchcaps.data.summary import note, recording
from torchcaps.data.survey import choose_preprocessing
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list, warn

_SIZES = (
    "one length with --dims 1",
    "a side or (height, width), or with --dims 3 three sides",
    "a side or (depth, height, width) with --dims 3",
)
_APPLIES_TO = {
    "label_column": "tables, and no table is read here",
    "split_column": "tables, and no table is read here",
    "group_column": "tables, and no table is read here",
    "group_folders": "pictures in folders CLASS/GROUP, labelled by those folders",
    "channels_last": "arrays and tables of pixels, whose layout may be open",
    "pixel_range": "raw arrays, tables of pixels and pictures of more than 8 bits",
}


def load_data(
    source: Any,
    *,
    class_names: Sequence[str] | None = None,
    preprocessing: Preprocessing | None = None,
    dims: int | None = None,
    image_size: int | tuple[int, ...] | None = None,
    fit: str | None = None,
    pixel_range: Range | None = None,
    channels_last: bool | None = None,
    multi_label: bool | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    group_column: str | None = None,
    group_folders: bool = False,
    skip_damaged: bool = False,
) -> Data:
    """Read labelled images, signals or volumes.

    The classes and the preprocessing come from the training split alone, unless they are given.
    An option that does not apply to the source is an error. With both `class_names` and
    `preprocessing` it may be a run's, for other data, and is only listed in `ignored_options`.

    Args:
        source: A path; `"mnist-sample"`, `"mnist"`, `"fashion-mnist"` or `"cifar10"`; a pair
            (images, labels) or a triple (images, labels, groups); a torch `Dataset` of
            (image, label); a `Data`; or a dict of these with
            the keys `train`, `validation` and `test`. An existing path wins over a name.
            `"multimnist"` and `"generated-affnist"` are made from MNIST, or from the copy that
            follows a colon, as in `"multimnist:mnist-sample"`.
        class_names: A run's classes. Labels are matched to them by name.
        preprocessing: A run's preprocessing, in place of the next four arguments.
        dims: 1 for signals, 2 for images (the default), 3 for volumes. It is never guessed.
        image_size: A side, or (height, width). By default that of the training images, shrunk to
            at most 224 a side. It also gives the shape of rows of pixels that are not square.
            For signals a length, and for volumes a side or (depth, height, width).
        fit: `"stretch"` (the default), `"crop"` or `"pad"`, for inputs of other proportions
            or lengths.
        pixel_range: The raw values of black and white in arrays. By default they are measured.
        channels_last: The layout of arrays whose shape leaves it open.
        multi_label: Whether an image has any number of labels. By default the labels decide.
        label_column: The heading of a table's labels, if it is not an obvious one.
        split_column: The heading of a table's splits: their names, or true and false.
        group_column: The heading of a table's groups, such as patients, which are never divided.
        group_folders: Whether the folders inside each class's folder are such groups.
        skip_damaged: Whether to go on, with a warning, without pictures that cannot be read.

    Raises:
        TorchcapsError: The source is missing, damaged or ambiguous, or has an unknown label.

    Examples:
        >>> images = np.zeros((3, 16, 24), np.uint8)
        >>> data = load_data((images, [10, 2, 10]))
        >>> data.class_names, data.train.labels.tolist(), data.preprocessing.shape
        (('2', '10'), [1, 0, 1], (1, 16, 24))
    """
    dims = _checked_dims(dims, preprocessing, source)
    size = _checked_size(image_size, dims)
    if dims == 1 and pixel_range is not None:
        raise TorchcapsError("pixel_range does not apply to signals, which are standardised")
    classes = None if class_names is None else _checked_classes(class_names)
    if preprocessing is not None:
        _check_agreement(preprocessing, size, fit, pixel_range)
    from_run = classes is not None and preprocessing is not None
    options = ReadOptions(
        shape=preprocessing.shape if preprocessing else (1, *size) if size else None,
        dims=dims,
        channels_last=channels_last,
        label_column=label_column,
        split_column=split_column,
        group_column=group_column,
        group_folders=group_folders,
        multi_label=multi_label,
        class_names=classes,
        channel_names=preprocessing.channel_names if preprocessing else (),
        from_run=from_run,
    )
    inherited: tuple[str, ...] = ()
    if isinstance(source, Data):
        if pixel_range is not None and tuple(pixel_range) != source.preprocessing.pixel_range:
            _refuse(["pixel_range"], source, options)
        _refuse(_given(options), source, options)
        if _is_ready(source, classes, preprocessing, multi_label, size, fit):
            return source
        pixel_range, inherited = None, source.summary  # its pixels are already scaled

    with recording() as summary, gathering_remarks():
        readers = open_source(source, options)
        # With a run's settings the caller is probably evaluating, and may never read the rest.
        needed = ["test"] if from_run and "test" in readers else [s for s in SPLITS if s in readers]
        first = readers[needed[0]](options)
        if multi_label is None:
            multi_label = first.labels.several
        known = classes or labelling.class_list(first.labels, first.title)
        later = replace(
            options,
            class_names=known,
            multi_label=multi_label,
            channel_names=options.channel_names or first.channel_names,
        )
        raws = [first, *(readers[name](later) for name in needed[1:])]
        if first.groups is None:
            summary.used_options -= {"group_column", "group_folders"}
        ignored = [name for name in _given(options) if name not in summary.used_options]
        _refuse(ignored, source, options)
        if skip_damaged:
            raws = without_damaged(raws)
        classes = classes or tuple(filter(set(raws[0].labels.names).__contains__, known))
        opened = dict(zip(needed, raws, strict=True))
        _report_groups(opened)

        def raw(name: str) -> RawSplit:
            if name not in opened:
                with recording() as late:
                    found = readers[name](later)
                for line in [line for line in late.lines if line not in summary.lines]:
                    note(line)
                if found.unreadable and not skip_damaged:
                    refuse_damaged([found])
                opened[name] = without_damaged([found])[0] if skip_damaged else found
            return opened[name]

        with naming_damaged([] if skip_damaged else raws):
            settings = preprocessing or choose_preprocessing(raws[0], dims, size, fit, pixel_range)
            # 8-bit pictures have no other scale than that of bytes.
            is_settled = not preprocessing and "pixel_range" not in summary.used_options
            if is_settled and pixel_range is not None and tuple(pixel_range) != BYTE:
                _refuse(["pixel_range"], source, options)
            splits = {s: _split(partial(raw, s), classes, multi_label, settings) for s in readers}
            for name in needed:  # a mistake in any label or file shows now, and not after training
                len(splits[name])
            for name in needed:
                splits[name].images(slice(0))
    if preprocessing is None and dims == 2:
        settings = replace(settings, background=_background(splits[needed[0]], settings))
    return Data(
        train=splits.get("train"),
        validation=splits.get("validation"),
        test=splits.get("test"),
        class_names=classes,
        multi_label=multi_label,
        preprocessing=settings,
        source=describe(source),
        summary=tuple(dict.fromkeys([*inherited, *summary.lines])),
        ignored_options=tuple(ignored),
    )


def _given(options: ReadOptions) -> list[str]:
    """The options that were set, of those that only some sources have a use for."""
    return [n for n in _APPLIES_TO if getattr(options, n, None) != getattr(ReadOptions, n, None)]


def _refuse(unused: Sequence[str], source: Any, options: ReadOptions) -> None:
    if unused and not options.from_run:
        what = "data that is already loaded" if isinstance(source, Data) else describe(source)
        raise TorchcapsError(
            f"{unused[0]} does not apply to {what}: it is for {_APPLIES_TO[unused[0]]}"
        )


def _report_groups(raws: Mapping[str, RawSplit]) -> None:
    groups = {
        name: set(raw.groups.tolist()) for name, raw in raws.items() if raw.groups is not None
    }
    if not groups:
        return
    note("Groups: " + ", ".join(f"{len(groups.get(n, ())) or 'none'} in {n}" for n in raws) + ".")
    shared = [
        f"{len(both):,} in both {one} and {other} ({format_list(sorted(both), 3)})"
        for one, other in itertools.combinations(groups, 2)
        if (both := groups[one] & groups[other])
    ]
    if shared:
        warn(f"the data's own splits share groups, which flatters the scores: {'; '.join(shared)}")


def _checked_dims(dims: Any, run: Preprocessing | None, source: Any) -> int:
    if dims is not None and (not isinstance(dims, Integral) or dims not in (1, 2, 3)):
        raise TorchcapsError(f"dims must be 1 (signals), 2 (images) or 3 (volumes), not {dims!r}")
    loaded = source.values() if isinstance(source, Mapping) else [source]
    fixed = [("the run's preprocessing", run)] if run else []
    fixed += [("the loaded data", data.preprocessing) for data in loaded if isinstance(data, Data)]
    for what, settings in fixed:
        dims = dims or settings.dims
        if dims != settings.dims:
            raise TorchcapsError(f"dims is {dims}, but {what} has {settings.dims}")
    return int(dims or 2)


def _checked_size(size: Any, dims: int) -> Shape | None:
    if size is None:
        return None
    sides = tuple(size) if isinstance(size, tuple | list) else (size,) * dims
    if len(sides) != dims or not all(
        isinstance(side, Integral) and int(side) > 0 for side in sides
    ):
        raise TorchcapsError(f"image_size must be {_SIZES[dims - 1]}, not {size!r}")
    return tuple(map(int, sides))


def _checked_classes(names: Sequence[str]) -> tuple[str, ...]:
    classes = tuple(map(str, names))
    if isinstance(names, str) or not 0 < len(set(map(labelling.clean_name, classes))) == len(
        classes
    ):
        raise TorchcapsError(
            f"class_names must be a list of different names, not {format_list(classes)}"
        )
    return classes


def _check_agreement(
    run: Preprocessing, size: Shape | None, fit: str | None, scale: Range | None
) -> None:
    for name, given, fixed in (
        ("image_size", size, run.shape[1:]),
        ("fit", fit, run.fit),
        ("pixel_range", scale and tuple(scale), run.pixel_range),
    ):
        if given not in (None, fixed):
            raise TorchcapsError(f"{name} is {given}, but the run's preprocessing has {fixed}")


def _is_ready(
    data: Data,
    classes: tuple[str, ...] | None,
    preprocessing: Preprocessing | None,
    multi_label: bool | None,
    size: Shape | None,
    fit: str | None,
) -> bool:
    return (
        classes in (None, data.class_names)
        and preprocessing in (None, data.preprocessing)
        and multi_label in (None, data.multi_label)
        and size in (None, data.preprocessing.shape[1:])
        and fit in (None, data.preprocessing.fit)
    )


def _split(
    raw: Callable[[], RawSplit],
    classes: tuple[str, ...],
    multi_label: bool,
    settings: Preprocessing,
) -> Split:
    images = cache(lambda: store(raw(), settings))
    return Split(
        settings.shape,
        lambda: labelling.encode(raw().labels, classes, multi_label, raw().where),
        lambda rows: images()[rows],
        lambda index: raw().name(index),
        lambda: _drawing(raw(), classes, settings),
        lambda: raw().groups,
    )


def _drawing(raw: RawSplit, classes: tuple[str, ...], settings: Preprocessing) -> Drawing | None:
    """A generated split's fresh draws, with the classes and the shape of its stored images."""
    if (draw := raw.draw) is None:
        return None
    places = labelling.class_places(raw.labels.names, classes)

    def converted(rows: np.ndarray, seed: int) -> Layers:
        images, objects = draw(rows, seed)
        if images.shape[2:] != settings.shape:
            flat = images.reshape(-1, *images.shape[2:])
            fitted = [fit_image(each, settings.shape, settings.fit, raw.title) for each in flat]
            images = np.array(fitted).reshape(*objects.shape, *settings.shape)
        return Layers(as_unit(images), places[objects])

    return converted


def _background(split: Split, settings: Preprocessing) -> str | None:
    count = min(len(split), 500, 8 * rows_per_chunk((0, *settings.shape)))
    sample = np.linspace(0, len(split) - 1, count).astype(np.int64)
    return common_background(split.images(sample).numpy())
