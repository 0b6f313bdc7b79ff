"""From the cases of a manifest to samples, and on to a model's inputs."""

from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from torchcaps.data import axes
from torchcaps.data.io.formats import checked_values, read_file
from torchcaps.data.manifest import Manifest, Stack
from torchcaps.data.preprocessing import Preprocessing
from torchcaps.data.request import Request
from torchcaps.data.sample import Caveats, Sample
from torchcaps.data.transforms.intensity import rescale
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

    def batches(self, manifest: Manifest) -> Iterator[Any]:
        """A stack's rows as arrays [N, C, *sizes]; other inputs as they are, in one batch."""
        stack, known = manifest.inputs, self.request
        if not isinstance(stack, Stack):
            yield stack
            return
        last = known.channels_last if stack.channels_last is None else stack.channels_last
        for chunk in stack.chunks():
            yield axes.channels_first(chunk, manifest.title, known.dims, known.shape, last)

    def samples(self, manifest: Manifest) -> Iterator[Sample]:
        """Every case as its source has it."""
        cases = chain.from_iterable(self.batches(manifest))
        return (self._case(manifest, index, given) for index, given in enumerate(cases))

    def _case(self, manifest: Manifest, index: int, given: Any) -> Sample:
        if not isinstance(stack := manifest.inputs, Stack):
            return self.sample(given)
        name = manifest.where(index)
        return Sample(checked_values(given, name, self.request.dims), name=name, scale=stack.scale)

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
        # A labelled array of the model's shape counts as framed; one to predict from does not.
        needs_steps = invert or (settings.fit == "content" and not self.request.labelled)
        start = 0
        for batch in self.batches(manifest):
            scaled = None if needs_steps else _scaled_at_once(batch, manifest, settings)
            if scaled is not None:
                yield start, scaled
            for index, given in enumerate(batch if scaled is None else (), start):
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


def _scaled_at_once(batch: Any, manifest: Manifest, settings: Preprocessing) -> np.ndarray | None:
    """A whole batch converted, if its rows need nothing but one scale."""
    if not isinstance(stack := manifest.inputs, Stack) or batch.shape[1:] != settings.shape:
        return None
    if settings.dims == 1 or not settings.clip:
        return settings.standardise.scaled(batch) if np.isfinite(batch).all() else None
    if settings.dims == 3:
        return None
    scale = stack.scale or settings.scale.shared_scale(batch)
    return None if scale is None else rescale(batch, scale, settings.scale.bounds(scale))
