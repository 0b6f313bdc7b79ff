"""What `predict` is given, as a stream of a model's inputs."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchcaps.data import damage
from torchcaps.data.decoding import Decoder
from torchcaps.data.io.formats import MissingExtraError
from torchcaps.data.manifest import Stack, index_name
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
        request, skips = self._request, bool(self._request.skip_damaged)
        decoder, causes, said = Decoder(request), list[str](), set[str]()
        seen = sound = 0

        def failed(error: TorchcapsError) -> None:
            if isinstance(error, MissingExtraError) or not (path or skips):
                raise error
            causes.append(str(error))

        for source in self._sources:
            path = source if isinstance(source, Path) else None
            try:
                for manifest in unlabelled.manifests_of(source, index_name(seen), request):
                    has_rows = path and isinstance(manifest.inputs, Stack)
                    for start, batch in decoder.converted(
                        manifest, self._settings, invert=self._invert, failed=failed
                    ):
                        for line in [n for n in (*manifest.notes, *decoder.notes) if n not in said]:
                            said.add(line)
                            notice("%s", printable(line))
                        for index, values in enumerate(as_unit(batch), start):
                            row = manifest.name(index) if has_rows else None
                            name = (
                                f"{path}, {row}" if row else str(path or index_name(seen + index))
                            )
                            if skips or not causes:
                                sound += 1
                                yield Item(torch.from_numpy(values), name, path, row)
                    seen += len(manifest)
            except TorchcapsError as error:
                failed(error)
                seen += 1
        decoder.caveats.warn()
        if causes and seen == 1:
            raise TorchcapsError(causes[0])
        damage.report(causes, request.noun, skips=skips, any_sound=bool(sound) or not skips)
