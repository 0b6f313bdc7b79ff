"""Choosing the preprocessing by measuring the training split."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from torchcaps.data import signals, volumes
from torchcaps.data.parts import ArraySplit, RawSplit, typical_size
from torchcaps.data.pixels import BYTE, UNIT, Range, Shape, extremes, range_for_training
from torchcaps.data.preprocessing import Preprocessing
from torchcaps.data.summary import mark_used, note
from torchcaps.errors import TorchcapsError
from torchcaps.messages import notice, warn
from torchcaps.progress import ProgressBar

LARGEST_DEFAULT_SIDE = 224
LARGEST_DEFAULT_LENGTH = 8192
_FITTED = {"stretch": "resampled", "crop": "cropped or padded", "pad": "padded"}


def choose_preprocessing(
    raw: RawSplit, dims: int, size: Shape | None, fit: str | None, scale: Range | None
) -> Preprocessing:
    """What suits these inputs, where `size`, `fit` and `scale` leave a choice."""
    if dims != 2 and isinstance(raw, ArraySplit) and (before := raw.converted_by):
        shape = (before.shape[0], *(size or before.shape[1:]))
        return replace(before, shape=shape, fit=fit or before.fit)
    fit = fit or "stretch"
    Preprocessing((1, *(size or (1,) * dims)), fit=fit)  # a mistake shows before all is read
    if dims == 1:
        return _for_signals(raw, size, fit)
    return (_for_images if dims == 2 else _for_volumes)(raw, size, fit, scale)


def _for_images(raw: RawSplit, size: Shape | None, fit: str, scale: Range | None) -> Preprocessing:
    (channels, height, width), seen = raw.survey()
    if size is None:
        shrink = min(1, LARGEST_DEFAULT_SIDE / max(height, width))
        size = max(1, round(height * shrink)), max(1, round(width * shrink))
        if shrink < 1:
            message = "Images of %d×%d are shrunk to %d×%d; image_size sets another size."
            notice(message, height, width, *size)
    if scale is None:
        scale = BYTE if seen is None else range_for_training(seen)
        if scale not in (UNIT, BYTE):
            notice("Pixels are scaled from %g..%g to 0..1; pixel_range sets another range.", *scale)
        if seen is not None and 0 < seen[1] < scale[1] / 8:
            warn(
                f"{raw.title}: the brightest pixel is {seen[1]:g} of {scale[1]:g}, so the images "
                "are nearly black; if they use another scale, give it as pixel_range"
            )
    return Preprocessing((channels, *size), fit=fit, pixel_range=scale)


def _with_equal_channels(raw: RawSplit) -> Iterator[tuple[np.ndarray, str]]:
    """Each input and its place."""
    channels = 0
    with ProgressBar(f"Measuring {raw.title}", len(raw)) as bar:
        for index, values in enumerate(raw.arrays()):
            channels = channels or len(values)
            if len(values) != channels:
                raise TorchcapsError(
                    f"{raw.where(index)} has {len(values)} channels, "
                    f"but {raw.name(0)} has {channels}"
                )
            yield values, raw.where(index)
            bar.advance(1)


def _for_signals(raw: RawSplit, size: Shape | None, fit: str) -> Preprocessing:
    lengths: Counter[Shape] = Counter()

    def recordings() -> Iterator[np.ndarray]:
        for values, where in _with_equal_channels(raw):
            signal = signals.without_padding(values, where)
            lengths[signal.shape[1:]] += 1
            yield signal

    mean, deviation = signals.moments(recordings())
    (typical,) = max(lengths) if fit == "pad" else typical_size(lengths)
    size = size or (min(typical, LARGEST_DEFAULT_LENGTH),)
    if set(lengths) != {size}:
        note(
            f"Signals of {_span(lengths)} samples are {_FITTED[fit]} to {size[0]}; "
            "image_size and fit change that."
        )
    names = raw.channel_names if len(raw.channel_names) == len(mean) else ()
    return Preprocessing(
        (len(mean), *size), fit=fit, mean=mean, deviation=deviation, channel_names=names
    )


def _for_volumes(raw: RawSplit, size: Shape | None, fit: str, scale: Range | None) -> Preprocessing:
    mark_used("pixel_range")
    sizes: Counter[Shape] = Counter()
    seen, are_bytes = [], True
    for volume, where in _with_equal_channels(raw):
        sizes[volume.shape[1:]] += 1
        seen.append(extremes(volume, where))
        are_bytes &= volume.dtype == np.uint8
    size = size or volumes.default_size(typical_size(sizes))
    if set(sizes) != {size}:
        note(
            f"Volumes of {_span(sizes)} are {_FITTED[fit]} to {'×'.join(map(str, size))}; "
            "image_size and fit change that."
        )
    shape = (len(volume), *size)
    if scale is None:
        scale = volumes.shared_range(seen, are_bytes)
        if scale is None:
            note("Each volume is scaled by its own intensities; pixel_range sets a shared scale.")
        elif scale not in (UNIT, BYTE):
            note(f"As in CT, {scale[0]:g}..{scale[1]:g} becomes 0..1; pixel_range sets a window.")
    return Preprocessing(shape, fit=fit, pixel_range=scale or BYTE, per_scan=scale is None)


def _span(sizes: Counter[Shape]) -> str:
    """The least and the greatest of each side."""
    ends = (np.min(list(sizes), axis=0), np.max(list(sizes), axis=0))
    return " to ".join(dict.fromkeys("×".join(map(str, end)) for end in ends))
