"""What `predict` is given, as a stream of a model's inputs."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchcaps.data import damage
from torchcaps.data.decoding import Decoder
from torchcaps.data.io.formats import MissingExtraError
from torchcaps.data.manifest import Manifest, Stack, index_name
from torchcaps.data.preprocessing import Preprocessing
from torchcaps.data.request import Request
from torchcaps.data.sources import unlabelled
from torchcaps.data.transforms.intensity import as_unit
from torchcaps.errors import TorchcapsError
from torchcaps.messages import notice, printable


class Item(NamedTuple):
    """One input.

    Attributes:
        values: Float32 of the preprocessing's shape.
        name: For the output: `cat.png`, `beats.csv, row 7`, `x.npy, index 0`, or in memory
            `index 3`, which counts all inputs so far.
        path: Its file; None if it came from memory.
        row: Its place in that file, if the file holds several: `row 7`, as a spreadsheet counts,
            or `index 0`.
    """

    values: torch.Tensor
    name: str
    path: Path | None = None
    row: str | None = None


class Inputs:
    """The pictures, signals or volumes in some sources, converted as they are taken.

    They are decoded and converted as `load_data` does it. With signals, a table is one recording
    if it has a column for each channel, and else has a signal in each row; a column of labels is
    left out. Once a file cannot be read, no more items come, and the error names all such files.

    Args:
        sources: A file, a folder, a PIL image, an array of one input or of a batch; or a list or
            an iterator of these.
        preprocessing: A run's.
        invert: As in `Preprocessing.__call__`.
        class_names: The run's classes, which help to find the labels in a table without headings.
        **reading: Any of the `ReadingOptions`.

    Attributes:
        total: How many items there are, for a progress bar; 0 if only reading will tell.
    """

    def __init__(
        self,
        sources: Any,
        preprocessing: Preprocessing,
        *,
        invert: bool = False,
        class_names: Sequence[str] | None = None,
        **reading: Any,
    ) -> None:
        self._settings, self._invert = preprocessing, invert
        self._request = Request(
            dims=preprocessing.dims,
            shape=preprocessing.shape,
            class_names=None if class_names is None else tuple(class_names),
            from_run=True,
            labelled=False,
            **reading,
        )
        self._sources: Iterable[Any] = unlabelled.expanded(sources, preprocessing.dims)
        self.total = 0
        if not hasattr(sources, "__next__"):
            self._sources = list(self._sources)
            counts = [unlabelled.count_in(source, self._request) for source in self._sources]
            self.total = sum(counts) if all(counts) else 0

    def batches(self, size: int) -> Iterator[tuple[torch.Tensor, list[Item]]]:
        """So many at a time, stacked and as they are."""
        items = iter(self)
        while batch := list(islice(items, size)):
            yield torch.stack([item.values for item in batch]), batch

    def __iter__(self) -> Iterator[Item]:
        decoder, skips = Decoder(self._request), bool(self._request.skip_damaged)
        causes: list[str] = []
        said: set[str] = set()
        seen = sound = 0
        for source in self._sources:
            path = source if isinstance(source, Path) else None
            failures: dict[int, TorchcapsError] = {}
            try:
                for manifest in unlabelled.manifests_of(source, index_name(seen), self._request):
                    for item in self._items(manifest, decoder, path, seen, failures):
                        for line in (*manifest.notes, *decoder.notes):
                            if line not in said:
                                said.add(line)
                                notice("%s", printable(line))
                        if skips or not (causes or failures):
                            sound += 1
                            yield item
                    seen += len(manifest)
            except TorchcapsError as error:
                failures[-1], seen = error, seen + 1
            for failure in failures.values():
                if isinstance(failure, MissingExtraError) or not (path or skips):
                    raise failure
                causes.append(str(failure))
        decoder.caveats.warn()
        if causes and seen == 1:
            raise TorchcapsError(causes[0])
        damage.report(causes, self._request.noun, skips=skips, any_sound=bool(sound) or not skips)

    def _items(
        self,
        manifest: Manifest,
        decoder: Decoder,
        path: Path | None,
        seen: int,
        failures: dict[int, TorchcapsError],
    ) -> Iterator[Item]:
        own: dict[int, TorchcapsError] = {}
        batches = decoder.converted(manifest, self._settings, invert=self._invert, failures=own)
        indices = (index for index in count() if index not in own)
        for values, index in zip(
            (row for b in batches for row in as_unit(b)), indices, strict=False
        ):
            failures |= {seen + at: error for at, error in own.items()}
            row = manifest.name(index) if path and isinstance(manifest.inputs, Stack) else None
            name = ", ".join(str(part) for part in (path, row) if part) or index_name(seen + index)
            yield Item(torch.from_numpy(values), name, path, row)
        failures |= {seen + at: error for at, error in own.items()}
