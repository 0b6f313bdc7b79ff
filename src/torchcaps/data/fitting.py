"""Fitting the preprocessing, by measuring the training split once."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from torchcaps.data.decoding import Decoder
from torchcaps.data.io.formats import read_size
from torchcaps.data.io.image import has_only_bytes
from torchcaps.data.manifest import Manifest, Stack
from torchcaps.data.preprocessing import Preprocessing
from torchcaps.data.sample import BYTE, UNIT, Range, Sample, Shape
from torchcaps.data.transforms.colour import as_shown, has_colour, has_further_bands
from torchcaps.data.transforms.content import border
from torchcaps.data.transforms.geometry import (
    DEFAULT_SIDE,
    Millimetres,
    default_size,
    odd_scans,
    plan_grid,
)
from torchcaps.data.transforms.intensity import (
    HOUNSFIELD,
    Spread,
    Standardise,
    have_unlike_ranges,
    pixel_type,
    shared_range,
)
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list, notice, warn
from torchcaps.progress import ProgressBar
from torchcaps.settings import Positive, checked

_SURVEYED = 2000  # pictures, evenly spread, that decide the size and the channels
_FITTED = {"stretch": "resampled", "crop": "cropped or padded", "pad": "padded"}


class Survey:
    """Measures a manifest's inputs, for the preprocessing that the request leaves open.

    Attributes:
        notes: Sentences for the data's summary.
        ranges: The values of the images and volumes that a `pixel_range` would apply to.
    """

    def __init__(self, manifest: Manifest, decoder: Decoder) -> None:
        self._manifest, self._decoder, self._request = manifest, decoder, decoder.request
        self._sizes, self._types = Counter[Shape](), list[str]()
        self._channels, self._channel_names = 1, tuple[str, ...]()
        self._band_counts, self._has_further_bands = set[int](), False
        self._scans = list[tuple[Shape, Millimetres]]()  # of the volumes that state a spacing
        self._scan_names = list[str]()
        self.notes, self.ranges = list[str](), list[Spread]()

    def fit(self) -> Preprocessing:
        dims, size, fit = self._request.dims, self._request.image_size, self._request.fit
        fit = fit or "stretch"
        Preprocessing((1, *(size or (1,) * dims)), fit=fit)  # a mistake shows before all is read
        spacing = self._asked_spacing()
        settings = {1: self._of_signals, 2: self._of_images, 3: self._of_volumes}[dims]()
        if spacing and not self._scans:
            raise TorchcapsError(
                f"{self._manifest.title} states no spacing: give image_size instead"
            )
        if self._scans:
            if not (size and spacing):
                self._check_extents()
            size, settings["field_of_view"] = plan_grid(self._scans, size, spacing, fit)
            self._explain_grid(size, settings["field_of_view"], fit)
        else:
            size = size or default_size(self._sizes, fit)
            self._explain_resizing(size, fit)
        return Preprocessing((self._channels, *size), fit=fit, **settings)

    def _asked_spacing(self) -> Millimetres | None:
        """That for each axis, if the options for volumes make sense."""
        request = self._request
        for name in ("spacing", "intensity"):
            if request.dims != 3 and getattr(request, name) is not None:
                raise TorchcapsError(f"{name} does not apply to {request.noun}s: it is for volumes")
        checked("intensity", Literal["set", "case"] | None, request.intensity)
        if request.intensity == "case" and request.pixel_range:
            raise TorchcapsError("pixel_range is one scale for the set: leave out intensity")
        if request.spacing is None:
            return None
        sides = checked("spacing", tuple[Positive, ...], request.spacing)
        if len(sides) not in (1, 3):
            raise TorchcapsError(f"spacing must be one number or three, not {request.spacing}")
        return sides * (3 // len(sides))

    def _check_extents(self) -> None:
        """No one grid suits scans of very different sizes, which mostly means a wrong header."""
        odd = [
            f"{self._scan_names[index]} (voxels of {_sides(self._scans[index][1])} mm)"
            for index in odd_scans(self._scans)
        ]
        if odd:
            raise TorchcapsError(
                f"{format_list(odd, 3)}: the size in millimetres is far from that of the other "
                "volumes; correct the spacing in the header, move the file away, or give both "
                "spacing and image_size"
            )

    def _explain_grid(self, size: Shape, field: Millimetres, fit: str) -> None:
        note = (
            f"A voxel is {_sides(np.divide(field, size))} mm, and each volume is centred in "
            f"{_sides(size)} of them; spacing and image_size change that."
        )
        if others := self._sizes.total() - len(self._scans):
            note += f" The {others:,} that state no spacing are {_FITTED[fit]} to that size."
        self.notes.insert(0, note)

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
        self.ranges.append(Spread.of(values, where))
        self._types.append(pixel_type(values.dtype))

    def _scaling(self, measured: Range) -> dict[str, Any]:
        """A range that was asked for is a window, and clips; one that was measured does not."""
        asked, kinds = self._request.pixel_range, set(self._types)
        kind = kinds.pop() if len(kinds) == 1 else "mixed"
        return {"pixel_range": asked or measured, "pixel_type": kind, "extrapolate": not asked}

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
        modalities, windows = Counter[str | None](), set[Range | None]()
        are_bytes = True
        for sample in self._every_sample():
            self._add_range(sample.values, sample.name)
            are_bytes &= sample.values.dtype == np.uint8 or sample.window == BYTE
            modalities[sample.modality] += 1
            windows.add(sample.window)
            if sample.spacing:
                self._scans.append((sample.values.shape, sample.spacing))
                self._scan_names.append(sample.name)
        [(modality, _)] = modalities.most_common(1)
        scale = shared_range(self.ranges, are_bytes=are_bytes)
        settings = self._scaling(HOUNSFIELD if modality == "CT" else scale)
        scale = settings["pixel_range"]
        has_unit = bool(self._request.pixel_range) or scale == HOUNSFIELD or modality == "PT"
        by_bits = not has_unit and len(windows) > 1 and None not in windows
        is_shared = has_unit or by_bits or are_bytes or scale == UNIT

        if self._request.intensity:
            reason = "as asked" if self._request.intensity == "case" else None
        elif modality == "MR" and not self._request.pixel_range:
            reason = "as the files say MRI"
        elif not is_shared and have_unlike_ranges(self.ranges):
            reason = "as their ranges differ more than twentyfold"
        else:
            reason = None
        if reason:
            self.notes.append(
                f"Each volume is scaled by its own intensities, {reason}; --intensity set gives "
                "them one scale."
            )
            return {"per_scan": True, "oriented": True}
        what = "the range of each file's bits" if by_bits else _span(scale)
        self.notes.append(
            f"The volumes share one scale: {'as in CT, ' * (scale == HOUNSFIELD)}{what} becomes "
            "0..1; pixel_range sets a window, and --intensity case scales each on its own."
        )
        return settings | {"windows": by_bits, "oriented": True}

    def _of_images(self) -> dict[str, Any]:
        inputs, asked = self._manifest.inputs, self._request.pixel_range
        if isinstance(inputs, Stack):
            self._measure_stack(inputs)
        else:
            self._measure_pictures(inputs)
        are_bytes = set(self._types) <= {"uint8"}
        if not are_bytes:  # Bytes among deeper values keep their own scale.
            pairs = zip(self.ranges, self._types, strict=True)
            self.ranges = [spread for spread, kind in pairs if kind != "uint8"]
            self._types = [kind for kind in self._types if kind != "uint8"]
        scale = asked or (shared_range(self.ranges, are_bytes=are_bytes) if self.ranges else BYTE)
        if not asked and scale not in (UNIT, BYTE):
            notice(
                "Pixels are scaled from %s to 0..1; pixel_range sets another range.", _span(scale)
            )
        brightest = max((each.high for each in self.ranges), default=0)
        if not asked and 0 < brightest < scale[1] / 8 and are_bytes:
            warn(
                f"{self._manifest.title}: the brightest pixel is {brightest:g} of 255, so the "
                "images are nearly black; if they use another scale, give it as pixel_range"
            )
        is_plain = not self.ranges or (are_bytes and scale == BYTE and not asked)
        return {"windows": not asked} | ({} if is_plain else self._scaling(scale))

    def _measure_stack(self, stack: Stack) -> None:
        start = 0
        for batch in self._decoder.batches(self._manifest):
            self._channels, self._sizes = batch.shape[1], Counter([batch.shape[2:]])
            if stack.scale or (batch.dtype == np.uint8 and start and self.ranges[-1].high == 255):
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
        surveyed = set(spread.tolist())
        with ProgressBar(f"Measuring {self._manifest.title}", len(inputs)) as bar:
            for index, given in enumerate(inputs):
                is_plain = isinstance(given, Path) and has_only_bytes(given)
                # Once colour has turned up, only the sizes of 8-bit pictures are open.
                if isinstance(given, Path) and is_plain and self._channels > 1:
                    self._band_counts.add(3)
                    if index in surveyed:
                        self._sizes[read_size(given, self._request)] += 1
                elif index in surveyed:
                    self._sizes[self._measure_picture(given).values.shape[1:]] += 1
                elif not is_plain:  # any of these may hold the extremes
                    self._measure_picture(given)
                bar.advance(1)
        if self._has_further_bands and len(self._band_counts) == 1:
            [self._channels] = self._band_counts

    def _measure_picture(self, given: Path | Sample) -> Sample:
        sample = self._decoder.sample(given)
        self._band_counts.add(len(sample.values))
        shown, has_more = as_shown(sample).values, has_further_bands(sample)
        self._has_further_bands |= has_more
        if len(shown) > self._channels and (sample.scale != BYTE or has_colour(shown)):
            self._channels = len(shown)
        if sample.scale is None and (sample.window is None or self._request.pixel_range):
            self._add_range(sample.values if has_more else shown, sample.name)
        return sample


def _sides(size: Iterable[float]) -> str:
    return "×".join(f"{side:.3g}" if isinstance(side, float) else str(side) for side in size)


def _span(scale: Range) -> str:
    return f"{scale[0]:g}..{scale[1]:g}"


def common_background(images: np.ndarray) -> Literal["dark", "light"] | None:
    """The background that nine in ten of these [N,C,H,W] images share, if any."""
    edges = np.median(border(images.mean(axis=1)), axis=-1)
    if (edges < 0.2).mean() >= 0.9:
        return "dark"
    return "light" if (edges > 0.7).mean() >= 0.9 else None
