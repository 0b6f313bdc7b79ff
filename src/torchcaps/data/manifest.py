"""`Manifest`: which cases a source has, known before any of them is decoded."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from torchcaps.data.labels import Labels
from torchcaps.data.sample import Range, Sample
from torchcaps.errors import TorchcapsError

CHUNK_VALUES = 2**20


def index_name(index: int) -> str:
    """The name of a case that has only a position, counted from 0."""
    return f"index {index}"


def rows_per_chunk(row_shape: Sequence[int]) -> int:
    """How many inputs of this shape to handle at once."""
    return max(1, CHUNK_VALUES // math.prod(row_shape))


def array_chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """An array's rows, some at a time."""
    step = rows_per_chunk(array.shape[1:])
    return (array[start : start + step] for start in range(0, len(array), step))


@dataclass(frozen=True, eq=False)
class Stack:
    """Inputs that are stored together, as the rows of an array or a table, and share one scale.

    Attributes:
        count: How many there are.
        chunks: Reads them from the start, some at a time, with their axes as they are stored.
        files: What they are read from. A cache of them is valid while these stay as they are.
        channels_last: Their layout, if the format settles it.
        scale: The values of black and white, if the format settles them.
        array: All of them, if they are in memory.
    """

    count: int
    chunks: Callable[[], Iterator[np.ndarray]]
    _: KW_ONLY
    files: Sequence[Path] = ()
    channels_last: bool | None = None
    scale: Range | None = None
    array: np.ndarray | None = None

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        """The rows of an array in memory."""
        return cls(len(array), partial(array_chunks, array), array=array)

    def __len__(self) -> int:
        return self.count

    def subset(self, rows: Sequence[int]) -> Self:
        """Only these rows, in their stored order."""
        kept = np.zeros(self.count, bool)
        kept[list(rows)] = True

        def chunks() -> Iterator[np.ndarray]:
            start = 0
            for chunk in self.chunks():
                if (own := kept[start : start + len(chunk)]).any():
                    yield chunk[own]
                start += len(chunk)

        # Without files, as they do not say which rows a cache holds.
        return replace(self, count=len(rows), chunks=chunks, array=None, files=())


class Layers(NamedTuple):
    """Generated images, each as the P objects whose clipped sum it is."""

    images: np.ndarray  # [B, P, C, H, W]
    classes: np.ndarray  # [B, P]


class StatedGroups(NamedTuple):
    """Where groups come from that no option asked for."""

    origin: str
    says_patients: bool  # unlike folders or a column `group`, which may be anything


Drawing = Callable[[np.ndarray, int], Layers]  # from rows and a seed


@dataclass(frozen=True, kw_only=True, eq=False)
class Manifest:
    """A table of the cases of one split, held as columns. A layout returns one for each split.

    Attributes:
        title: The file or the folder, for messages.
        inputs: Where each case lies: in a file of its own, in memory, or in a row of a `Stack`.
        labels: Each case's; None when predicting.
        groups: The name of each case's group, such as its patient, if the source has groups.
        stated_groups: Set if the groups are yet to be judged, since they may be no patients.
        hints: The stated groups that were judged to be none. A run may yet know them.
        name: A case's short name, such as its file's or its row's.
        place: Where a case is listed, if the title and its name do not say.
        missing: For each case that is listed but had to be left out, why.
        draw: In a generated set, makes rows anew; their classes index the labels' names.
        notes: Sentences on how the source was read, for the data's summary.
        used_options: The options that some sources have no use for, and this one had.
    """

    title: str
    inputs: Sequence[Path | Sample] | Stack
    labels: Labels | None = None
    groups: np.ndarray | None = None
    stated_groups: StatedGroups | None = None
    hints: np.ndarray | None = None
    name: Callable[[int], str] = index_name
    place: Callable[[int], str] | None = None
    missing: Sequence[str] = ()
    draw: Drawing | None = None
    notes: tuple[str, ...] = ()
    used_options: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if self.labels is not None and len(self.labels.values) != len(self):
            raise TorchcapsError(
                f"{self.title} has {len(self):,} inputs but {len(self.labels.values):,} labels"
            )

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def files(self) -> Sequence[Path]:
        """Those that hold the inputs; none if they are in memory."""
        if isinstance(self.inputs, Stack):
            return self.inputs.files
        is_on_disk = len(self) and isinstance(self.inputs[0], Path)
        return [each for each in self.inputs if isinstance(each, Path)] if is_on_disk else ()

    def where(self, index: int) -> str:
        """A case's place, for messages."""
        return self.place(index) if self.place else f"{self.title}, {self.name(index)}"

    def subset(self, rows: Sequence[int]) -> Self:
        """Only these cases, whose rows rise."""
        inputs = self.inputs
        return replace(
            self,
            inputs=inputs.subset(rows) if isinstance(inputs, Stack) else [inputs[r] for r in rows],
            labels=self.labels and self.labels.subset(rows),
            groups=None if self.groups is None else self.groups[list(rows)],
            hints=None if self.hints is None else self.hints[list(rows)],
            name=lambda index: self.name(rows[index]),
            place=lambda index: self.where(rows[index]),
        )


Manifests = dict[str, Manifest]  # under "train", "validation" and "test"


def with_notes(manifests: Manifests, *notes: str) -> Manifests:
    return {split: replace(each, notes=(*notes, *each.notes)) for split, each in manifests.items()}
