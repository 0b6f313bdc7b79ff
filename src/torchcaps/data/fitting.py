"""Fitting the preprocessing, by measuring the training split once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from torchcaps.data.axes import extremes
from torchcaps.data.decoding import Decoder
from torchcaps.data.io.formats import read_size
from torchcaps.data.manifest import Manifest, Stack
from torchcaps.data.preprocessing import Preprocessing
from torchcaps.data.request import Request
from torchcaps.data.sample import BYTE, UNIT, Range, Sample, Shape
from torchcaps.data.transforms.colour import has_colour
from torchcaps.data.transforms.content import border
from torchcaps.data.transforms.geometry import DEFAULT_SIDE, default_size
from torchcaps.data.transforms.intensity import ScaleImage, ScaleVolume, Standardise, pixel_type
from torchcaps.errors import TorchcapsError
from torchcaps.messages import NOUNS, notice, warn
from torchcaps.progress import ProgressBar

_SURVEYED = 2000  # pictures, evenly spread, that decide the size and the channels
_FITTED = {"stretch": "resampled", "crop": "cropped or padded", "pad": "padded"}


class Fitted(NamedTuple):
    """A preprocessing, sentences for the summary, and whether `pixel_range` could apply."""

    preprocessing: Preprocessing
    notes: list[str]
    has_raw_values: bool = True


@dataclass
class _Survey:
    """Of some images. `seen` and `types` are of those that state no scale."""

    channels: int = 1
    sizes: Counter[Shape] = field(default_factory=Counter)
    seen: list[float] = field(default_factory=list)
    types: set[str] = field(default_factory=set)
    any_stated: bool = False

    def add(self, sample: Sample) -> None:
        if sample.scale != BYTE or has_colour(sample.values):
            self.channels = max(self.channels, len(sample.values))
        if sample.scale is None:
            self.seen += extremes(sample.values, sample.name)
            self.types.add(pixel_type(sample.values.dtype))
        self.any_stated |= sample.scale is not None


def fit_preprocessing(
    manifest: Manifest,
    decoder: Decoder,
    size: Shape | None = None,
    fit: str = "stretch",
    scale: Range | None = None,
) -> Fitted:
    """What suits these inputs, where `size`, `fit` and `scale` leave a choice."""
    dims = decoder.request.dims
    Preprocessing((1, *(size or (1,) * dims)), fit=fit)  # a mistake shows before all is read
    if dims == 2:
        return _for_images(manifest, decoder, size, fit, scale)
    sizes: Counter[Shape] = Counter()
    samples = _measured(manifest, decoder, sizes)
    fitted = _for_signals(samples) if dims == 1 else _for_volumes(samples, scale)
    size = size or default_size(sizes, fit)
    if set(sizes) != {size}:
        ends = (np.min(list(sizes), axis=0), np.max(list(sizes), axis=0))
        span = " to ".join(dict.fromkeys("×".join(map(str, end)) for end in ends))
        fitted.notes.insert(
            0,
            f"{NOUNS[dims].title()}s of {span}{' samples' * (dims == 1)} are {_FITTED[fit]} to "
            f"{'×'.join(map(str, size))}; image_size and fit change that.",
        )
    shape = (fitted.preprocessing.shape[0], *size)
    return fitted._replace(preprocessing=replace(fitted.preprocessing, shape=shape, fit=fit))


def _measured(manifest: Manifest, decoder: Decoder, sizes: Counter[Shape]) -> Iterator[Sample]:
    """Each sample, once its size is counted and its channels are those of the first."""
    channels = 0
    with ProgressBar(f"Measuring {manifest.title}", len(manifest)) as bar:
        for index, sample in enumerate(decoder.samples(manifest)):
            channels = channels or len(sample.values)
            if len(sample.values) != channels:
                raise TorchcapsError(
                    f"{manifest.where(index)} has {len(sample.values)} channels, "
                    f"but {manifest.name(0)} has {channels}"
                )
            sizes[sample.values.shape[1:]] += 1
            yield sample
            bar.advance(1)


def _for_signals(samples: Iterator[Sample]) -> Fitted:
    names: tuple[str, ...] = ()

    def signals() -> Iterator[np.ndarray]:
        nonlocal names
        for sample in samples:
            names = names or sample.channel_names
            yield sample.values

    step = Standardise.fit(signals())
    shape = (len(step.mean), 1)
    found = Preprocessing(shape, mean=step.mean, deviation=step.deviation, channel_names=names)
    return Fitted(found, [])


def _for_volumes(samples: Iterator[Sample], scale: Range | None) -> Fitted:
    seen, are_bytes, notes = [], True, []
    for sample in samples:
        seen.append(extremes(sample.values, sample.name))
        are_bytes &= sample.values.dtype == np.uint8
    if scale is None:
        scale = ScaleVolume.fit(seen, are_bytes).pixel_range
        if scale is None:
            notes = [
                "Each volume is scaled by its own intensities; pixel_range sets a shared scale."
            ]
        elif scale not in (UNIT, BYTE):
            notes = [
                f"As in CT, {scale[0]:g}..{scale[1]:g} becomes 0..1; pixel_range sets a window."
            ]
    shape = (len(sample.values), 1, 1, 1)
    return Fitted(Preprocessing(shape, pixel_range=scale or BYTE, per_scan=scale is None), notes)


def _for_images(
    manifest: Manifest, decoder: Decoder, size: Shape | None, fit: str, scale: Range | None
) -> Fitted:
    inputs, notes = manifest.inputs, []
    if isinstance(inputs, Stack):
        survey = _survey_stack(inputs, manifest, decoder)
        notes = [] if inputs.scale else _other_reading(inputs, survey, decoder.request)
    else:
        survey = _survey_pictures(inputs, manifest.title, decoder, all_read=bool(scale))
    if size is None:
        size, usual = default_size(survey.sizes, fit), survey.sizes.most_common(1)[0][0]
        if max(usual) > max(size) == DEFAULT_SIDE:
            message = "Images of %d×%d are shrunk to %d×%d; image_size sets another size."
            notice(message, *usual, *size)
    if scale is None and not survey.any_stated:
        scale = ScaleImage.fit((min(survey.seen), brightest := max(survey.seen))).pixel_range
        if scale not in (UNIT, BYTE):
            notice("Pixels are scaled from %g..%g to 0..1; pixel_range sets another range.", *scale)
        if 0 < brightest < scale[1] / 8:
            warn(
                f"{manifest.title}: the brightest pixel is {brightest:g} of {scale[1]:g}, so the "
                "images are nearly black; if they use another scale, give it as pixel_range"
            )
    kind: Any = survey.types.pop() if scale and len(survey.types) == 1 else None
    shape = (survey.channels, *size)
    found = Preprocessing(shape, fit=fit, pixel_range=scale or BYTE, pixel_type=kind)
    return Fitted(found, notes, bool(survey.seen))


def _survey_stack(stack: Stack, manifest: Manifest, decoder: Decoder) -> _Survey:
    survey, start = _Survey(any_stated=bool(stack.scale)), 0
    for batch in decoder.batches(manifest):
        survey.channels, survey.sizes = batch.shape[1], Counter([batch.shape[2:]])
        if stack.scale or (batch.dtype == np.uint8 and 255 in survey.seen):
            break
        # The first image that is not finite, if there is one, gives the error its place.
        suspect = start + int(np.isfinite(batch).all(axis=(1, 2, 3)).argmin())
        survey.seen += extremes(batch, manifest.where(suspect))
        survey.types.add(pixel_type(batch.dtype))
        start += len(batch)
    return survey


def _other_reading(stack: Stack, survey: _Survey, request: Request) -> list[str]:
    """A note if arrays that pass as images may well be signals or volumes."""
    stored, size = next(stack.chunks()).shape[1:], "×".join(map(str, *survey.sizes))
    advice = "if they are signals, give --dims 1."
    if len(stored) == 1 and request.shape is None:
        return [f"Rows of {stored[0]:,} values are read as {size} images; {advice}"]
    if len(stored) == 2 and max(stored) >= 8 * min(stored):
        return [f"Arrays of {size} are read as images; {advice}"]
    if survey.channels > 4 and request.channels_last is None:
        return [f"The images have {survey.channels} channels; if these are slices, give --dims 3."]
    return []


def _survey_pictures(
    inputs: Sequence[Path | Sample], title: str, decoder: Decoder, *, all_read: bool
) -> _Survey:
    spread = np.linspace(0, len(inputs) - 1, min(len(inputs), _SURVEYED)).round().astype(int)
    survey = _Survey()
    with ProgressBar(f"Measuring {title}", len(spread)) as bar:
        for given in map(inputs.__getitem__, spread.tolist()):
            # Once 8-bit colour has turned up, only the sizes are open, and headers give those.
            if (
                isinstance(given, Path)
                and survey.channels > 1
                and survey.any_stated
                and not all_read
            ):
                survey.sizes[read_size(given, decoder.request)] += 1
            else:
                survey.add(sample := decoder.sample(given))
                survey.sizes[sample.values.shape[1:]] += 1
            bar.advance(1)
        if not survey.any_stated:  # any of the others may hold the extremes
            bar.total = len(inputs)
            for index in np.setdiff1d(np.arange(len(inputs)), spread).tolist():
                survey.add(decoder.sample(inputs[index]))
                bar.advance(1)
            survey.any_stated = False
    return survey


def common_background(images: np.ndarray) -> Literal["dark", "light"] | None:
    """The background that nine in ten of these [N,C,H,W] images share, if any."""
    edges = np.median(border(images.mean(axis=1)), axis=-1)
    if (edges < 0.2).mean() >= 0.9:
        return "dark"
    return "light" if (edges > 0.7).mean() >= 0.9 else None
