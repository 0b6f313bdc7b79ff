"""From the cases of a manifest to samples, and on to a model's inputs."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchcaps.data import axes
from torchcaps.data.io.formats import read_file
from torchcaps.data.manifest import Manifest, Stack
from torchcaps.data.preprocessing import Preprocessing
from torchcaps.data.request import Request
from torchcaps.data.sample import Caveats, Range, Sample
from torchcaps.data.transforms.intensity import ScaleImage, rescale
from torchcaps.errors import TorchcapsError

_MAX_NOTES = 5


class Decoder:
    """Reads cases as a request asks, and gathers what their samples have to say.

    Attributes:
        notes: The first few different notes of the samples.
        caveats: Those of the samples that were converted.
    """

    def __init__(self, request: Request) -> None:
        self.request, self.caveats = request, Caveats()
        self.notes: dict[str, None] = {}
        self._extremes: dict[Stack, Range] = {}

    def sample(self, given: Path | Sample) -> Sample:
        """One of a manifest's inputs that are not stacked."""
        sample = read_file(given, self.request) if isinstance(given, Path) else given
        if len(self.notes) < _MAX_NOTES:
            self.notes |= dict.fromkeys(sample.notes)
        return sample

    def batches(self, stack: Stack, title: str) -> Iterator[np.ndarray]:
        """A stack's rows as [N, C, *sizes]."""
        known = self.request
        last = known.channels_last if stack.channels_last is None else stack.channels_last
        for chunk in stack.chunks():
            yield axes.channels_first(chunk, title, known.dims, known.shape, last)

    def extremes(self, stack: Stack, manifest: Manifest) -> Range:
        """The least and the greatest value in a manifest's stack."""
        if stack not in self._extremes:
            low, high, start = math.inf, -math.inf, 0
            for batch in self.batches(stack, manifest.title):
                # The first input that is not finite, if there is one, gives the error its place.
                suspect = np.isfinite(batch).reshape(len(batch), -1).all(axis=1).argmin()
                seen = axes.extremes(batch, manifest.where(start + int(suspect)))
                low, high, start = min(low, seen[0]), max(high, seen[1]), start + len(batch)
                if batch.dtype == np.uint8 and high == 255:
                    break
            self._extremes[stack] = low, high
        return self._extremes[stack]

    def samples(self, manifest: Manifest) -> Iterator[Sample]:
        """Every case as its source has it."""
        if not isinstance(stack := manifest.inputs, Stack):
            yield from map(self.sample, stack)
            return
        rows = (row for batch in self.batches(stack, manifest.title) for row in batch)
        for index, values in enumerate(rows):
            yield self._row(values, manifest.where(index), stack.scale)

    def _row(self, values: np.ndarray, name: str, scale: Range | None) -> Sample:
        return Sample(axes.checked(values, name, self.request.dims), name=name, scale=scale)

    def converted(
        self,
        manifest: Manifest,
        settings: Preprocessing,
        *,
        invert: bool = False,
        failures: dict[int, TorchcapsError] | None = None,
    ) -> Iterator[np.ndarray]:
        """The model's inputs in batches, as bytes for 0..1 or as float32.

        With `failures`, a case that cannot be converted is put there under its index.
        """
        index = 0
        for batch, scale in self._with_scales(manifest, settings):
            if scale and not invert and _needs_only_scaling(batch, settings):
                yield rescale(np.asarray(batch), scale)
                index += len(batch)
                continue
            for given in batch:
                try:
                    is_row = isinstance(given, np.ndarray)
                    sample = self._row(given, manifest.where(index), scale) if is_row else given
                    sample = settings.apply(self.sample(sample), invert=invert)
                except TorchcapsError as error:
                    if failures is None:
                        raise
                    failures[index] = error
                else:
                    self.caveats.add(sample)
                    yield sample.values[None]
                index += 1

    def _with_scales(
        self, manifest: Manifest, settings: Preprocessing
    ) -> Iterator[tuple[np.ndarray | Sequence[Any], Range | None]]:
        """Batches of cases. The images of a stack share one scale, which all of them decide."""
        if not isinstance(stack := manifest.inputs, Stack):
            yield stack, None
            return
        for batch in self.batches(stack, manifest.title):
            scale = stack.scale
            if scale is None and settings.dims == 2 and settings.clip:
                seen, step = self.extremes(stack, manifest), ScaleImage(settings.pixel_range)
                scale = step.scale_of(seen, batch.dtype, manifest.title, alone=False)
            yield batch, scale


def _needs_only_scaling(batch: np.ndarray | Sequence[Any], settings: Preprocessing) -> bool:
    """Whether these are images of the model's shape, of which a whole batch is done at once."""
    return settings.dims == 2 and settings.clip and np.shape(batch)[1:] == settings.shape
