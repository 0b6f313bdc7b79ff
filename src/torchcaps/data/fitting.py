"""Fitting the preprocessing, by measuring the training split once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from torchcaps.data.axes import extremes
from torchcaps.data.decoding import Decoder
from torchcaps.data.io.formats import read_size
from torchcaps.data.manifest import Manifest, Stack
from torchcaps.data.preprocessing import Preprocessing
from torchcaps.data.sample import BYTE, UNIT, Range, Sample, Shape
from torchcaps.data.transforms.colour import has_colour
from torchcaps.data.transforms.content import border
from torchcaps.data.transforms.geometry import DEFAULT_SIDE, default_size
from torchcaps.data.transforms.intensity import ScaleImage, ScaleVolume, Standardise, pixel_type
from torchcaps.errors import TorchcapsError
from torchcaps.messages import notice, warn
from torchcaps.progress import ProgressBar

_SURVEYED = 2000  # pictures, evenly spread, that decide the size and the channels
_FITTED = {"stretch": "resampled", "crop": "cropped or padded", "pad": "padded"}
_PER_SCAN = "Each volume is scaled by its own intensities; pixel_range sets a shared scale."


class Survey:
    """Measures a manifest's inputs, for the preprocessing that the request leaves open.

    Attributes:
        notes: Sentences for the data's summary.
        ranges: The extremes of the images and volumes that a `pixel_range` would apply to.
    """

    def __init__(self, manifest: Manifest, decoder: Decoder) -> None:
        self._manifest, self._decoder, self._request = manifest, decoder, decoder.request
        self._sizes, self._types = Counter[Shape](), set[str]()
        self._channels, self._channel_names, self._states_scale = 1, tuple[str, ...](), False
        self.notes, self.ranges = list[str](), list[Range]()

    def fit(self) -> Preprocessing:
        dims, size, fit = self._request.dims, self._request.image_size, self._request.fit
        fit = fit or "stretch"
        Preprocessing((1, *(size or (1,) * dims)), fit=fit)  # a mistake shows before all is read
        scaling = {1: self._of_signals, 2: self._of_images, 3: self._of_volumes}[dims]()
        size = size or default_size(self._sizes, fit)
        self._explain_resizing(size, fit)
        return Preprocessing((self._channels, *size), fit=fit, **scaling)

    def _explain_resizing(self, size: Shape, fit: str) -> None:
        dims, sizes = self._request.dims, list(self._sizes)
        if dims != 2 and sizes != [size]:
            span = " to ".join(dict.fromkeys(map(_sides, (np.min(sizes, 0), np.max(sizes, 0)))))
            what = f"Signals of {span} samples" if dims == 1 else f"Volumes of {span}"
            note = f"{what} are {_FITTED[fit]} to {_sides(size)}; image_size and fit change that."
            self.notes.insert(0, note)
        elif dims == 2 and not self._request.image_size:
            usual = self._sizes.most_common(1)[0][0]
            if max(usual) > max(size) == DEFAULT_SIDE:
                message = "Images of %s are shrunk to %s; image_size sets another size."
                notice(message, _sides(usual), _sides(size))

    def _add_range(self, values: np.ndarray, where: str) -> None:
        self.ranges.append(extremes(values, where))
        self._types.add(pixel_type(values.dtype))

    def _every_sample(self) -> Iterator[Sample]:
        """Signals or volumes, which must all have the channels of the first."""
        manifest = self._manifest
        with ProgressBar(f"Measuring {manifest.title}", len(manifest)) as bar:
            for index, sample in enumerate(self._decoder.samples(manifest)):
                if index and len(sample.values) != self._channels:
                    raise TorchcapsError(
                        f"{manifest.where(index)} has {len(sample.values)} channels, "
                        f"but {manifest.name(0)} has {self._channels}"
                    )
                self._channels = len(sample.values)
                self._channel_names = self._channel_names or sample.channel_names
                self._sizes[sample.values.shape[1:]] += 1
                yield sample
                bar.advance(1)

    def _of_signals(self) -> dict[str, Any]:
        step = Standardise.fit(sample.values for sample in self._every_sample())
        return {
            "mean": step.mean,
            "deviation": step.deviation,
            "channel_names": self._channel_names,
        }

    def _of_volumes(self) -> dict[str, Any]:
        for sample in self._every_sample():
            self._add_range(sample.values, sample.name)
        if self._request.pixel_range:
            return {"pixel_range": self._request.pixel_range}
        scale = ScaleVolume.fit(self.ranges, are_bytes=self._types == {"uint8"}).pixel_range
        if scale is None:
            self.notes.append(_PER_SCAN)
        elif scale not in (UNIT, BYTE):
            window = f"{scale[0]:g}..{scale[1]:g}"
            self.notes.append(f"As in CT, {window} becomes 0..1; pixel_range sets a window.")
        return {"pixel_range": scale or BYTE, "per_scan": scale is None}

    def _of_images(self) -> dict[str, Any]:
        inputs, scale = self._manifest.inputs, self._request.pixel_range
        if isinstance(inputs, Stack):
            self._measure_stack(inputs)
        else:
            self._measure_pictures(inputs)
        if scale is None and self._states_scale:
            return {}
        if scale is None:
            darkest, brightest = float(np.min(self.ranges)), float(np.max(self.ranges))
            scale = ScaleImage.fit((darkest, brightest)).pixel_range
            if scale not in (UNIT, BYTE):
                message = "Pixels are scaled from %g..%g to 0..1; pixel_range sets another range."
                notice(message, *scale)
            if 0 < brightest < scale[1] / 8:
                warn(
                    f"{self._manifest.title}: the brightest pixel is {brightest:g} of "
                    f"{scale[1]:g}, so the images are nearly black; if they use another scale, "
                    "give it as pixel_range"
                )
        kind = self._types.pop() if len(self._types) == 1 else None
        is_default = (scale, kind) == (BYTE, "uint8")  # as with 8-bit pictures
        return {} if is_default else {"pixel_range": scale, "pixel_type": kind}

    def _measure_stack(self, stack: Stack) -> None:
        self._states_scale, start = bool(stack.scale), 0
        for batch in self._decoder.batches(self._manifest):
            self._channels, self._sizes = batch.shape[1], Counter([batch.shape[2:]])
            if stack.scale or (batch.dtype == np.uint8 and start and self.ranges[-1][1] == 255):
                break
            # The first image that is not finite, if there is one, gives the error its place.
            suspect = start + int(np.isfinite(batch).all(axis=(1, 2, 3)).argmin())
            self._add_range(batch, self._manifest.where(suspect))
            start += len(batch)
        if not stack.scale:
            self.notes += self._other_reading(next(stack.chunks()).shape[1:])

    def _other_reading(self, stored: Shape) -> list[str]:
        """A note if arrays that pass as images may well be signals or volumes."""
        size, channels = _sides(*self._sizes), self._channels
        advice = "if they are signals, give --dims 1."
        if len(stored) == 1 and self._request.shape is None:
            return [f"Rows of {stored[0]:,} values are read as {size} images; {advice}"]
        if len(stored) == 2 and max(stored) >= 8 * min(stored):
            return [f"Arrays of {size} are read as images; {advice}"]
        if channels > 4 and self._request.channels_last is None:
            return [f"The images have {channels} channels; if these are slices, give --dims 3."]
        return []

    def _measure_pictures(self, inputs: Sequence[Path | Sample]) -> None:
        spread = np.linspace(0, len(inputs) - 1, min(len(inputs), _SURVEYED)).round().astype(int)
        with ProgressBar(f"Measuring {self._manifest.title}", len(spread)) as bar:
            for given in map(inputs.__getitem__, spread.tolist()):
                # Once 8-bit colour has turned up, only the sizes are open, and headers give those.
                is_settled = self._channels > 1 and self._states_scale
                if is_settled and isinstance(given, Path) and not self._request.pixel_range:
                    self._sizes[read_size(given, self._request)] += 1
                else:
                    sample = self._measure_picture(given)
                    self._sizes[sample.values.shape[1:]] += 1
                    self._states_scale |= sample.scale is not None
                bar.advance(1)
            if not self._states_scale:  # any of the others may hold the extremes
                bar.total = len(inputs)
                for index in np.setdiff1d(np.arange(len(inputs)), spread).tolist():
                    self._measure_picture(inputs[index])
                    bar.advance(1)

    def _measure_picture(self, given: Path | Sample) -> Sample:
        sample = self._decoder.sample(given)
        is_wider = len(sample.values) > self._channels
        if is_wider and (sample.scale != BYTE or has_colour(sample.values)):
            self._channels = len(sample.values)
        if sample.scale is None:
            self._add_range(sample.values, sample.name)
        return sample


def _sides(size: Sequence[int]) -> str:
    return "×".join(map(str, size))


def common_background(images: np.ndarray) -> Literal["dark", "light"] | None:
    """The background that nine in ten of these [N,C,H,W] images share, if any."""
    edges = np.median(border(images.mean(axis=1)), axis=-1)
    if (edges < 0.2).mean() >= 0.9:
        return "dark"
    return "light" if (edges > 0.7).mean() >= 0.9 else None
