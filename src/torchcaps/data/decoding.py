"""From the cases of a manifest to samples, and on to a model's inputs."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, cast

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

    def samples(self, manifest: Manifest) -> Iterator[Sample]:
        """Every case as its source has it."""
        if not isinstance(stack := manifest.inputs, Stack):
            yield from map(self.sample, stack)
            return
        rows = (row for batch in self.batches(stack, manifest.title) for row in batch)
        yield from (self._case(manifest, index, row) for index, row in enumerate(rows))

    def _case(self, manifest: Manifest, index: int, given: Path | Sample | np.ndarray) -> Sample:
        if not isinstance(given, np.ndarray):
            return self.sample(given)
        name, scale = manifest.where(index), cast(Stack, manifest.inputs).scale
        return Sample(axes.checked(given, name, self.request.dims), name=name, scale=scale)

    def converted(
        self,
        manifest: Manifest,
        settings: Preprocessing,
        *,
        invert: bool = False,
        failed: Callable[[TorchcapsError], None] | None = None,
    ) -> Iterator[tuple[int, np.ndarray]]:
        """The model's inputs in batches, each after its first case's index: bytes or float32.

        A case that cannot be converted is left out if `failed` takes its error.
        """
        inputs, start = manifest.inputs, 0
        batches: Iterable[Any] = [inputs]
        if isinstance(inputs, Stack):
            batches = self.batches(inputs, manifest.title)
        for batch in batches:
            if (
                isinstance(inputs, Stack)
                and not invert
                and (scale := _only_scale(batch, inputs, settings))
            ):
                yield start, rescale(batch, scale)
            else:
                for index, given in enumerate(batch, start):
                    try:
                        sample = settings.apply(self._case(manifest, index, given), invert=invert)
                    except TorchcapsError as error:
                        if failed is None:
                            raise
                        failed(error)
                    else:
                        self.caveats.add(sample)
                        yield index, sample.values[None]
            start += len(batch)


def _only_scale(batch: np.ndarray, stack: Stack, settings: Preprocessing) -> Range | None:
    """The scale of images that need no other step, so that a whole batch is done at once."""
    if settings.dims != 2 or not settings.clip or batch.shape[1:] != settings.shape:
        return None
    return stack.scale or ScaleImage(settings.pixel_range, settings.pixel_type).shared_scale(batch)
