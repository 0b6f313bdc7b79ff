"""What a reader hands over: labelled images as they are in the source, not yet converted."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from torchcaps.data.fitting import fit_image
from torchcaps.data.labels import Labels
from torchcaps.data.pixels import (
    UNIT,
    Range,
    Shape,
    check_numeric,
    extremes,
    range_for,
    rescale,
)
from torchcaps.data.preprocessing import Preprocessing, arranged, convert
from torchcaps.data.summary import mark_used, note
from torchcaps.errors import TorchcapsError
from torchcaps.progress import ProgressBar

CHUNK_VALUES = 2**20
_SURVEYED = 2000  # pictures, evenly spread, that decide the size and the channels
_TINT = 8  # levels by which lossy formats may colour a grey picture


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What is known about a source that its files may leave open; see `load_data`.

    Attributes:
        from_run: Whether a run recorded these, perhaps for other data, so that some may not apply.
        labelled: Whether labels are needed; for predicting they are not.
    """

    shape: Shape | None = None
    dims: int = 2
    channels_last: bool | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    group_folders: bool = False
    multi_label: bool | None = None
    class_names: tuple[str, ...] | None = None
    channel_names: tuple[str, ...] = ()
    from_run: bool = False
    labelled: bool = True

    @property
    def kind(self) -> str:
        """What one input is called."""
        return ("signal", "image", "volume")[self.dims - 1]


class Survey(NamedTuple):
    """The typical shape of some images, and their extremes unless their scale is settled."""

    shape: Shape
    seen: Range | None


class Layers(NamedTuple):
    """Generated images, each as the P objects whose clipped sum it is."""

    images: np.ndarray  # [B, P, C, H, W]
    classes: np.ndarray  # [B, P]


Drawing = Callable[[np.ndarray, int], Layers]  # from rows and a seed


@dataclass
class RawSplit:
    """One split of a source.

    Attributes:
        title: The file or folder, for messages.
        name: The short name of an image: its file, or its row.
        files: What the pixels are read from, if that is files: a cache is valid while they last.
        place: Where an image is listed, if its title and name do not say.
        draw: In a generated set, makes rows anew; their classes index the labels' names.
        groups: The name of each image's group, if the source has groups.
        unreadable: Why each picture that the reader had to leave out cannot be read.
        channel_names: The headings that the channels of its recordings must have, if any.
    """

    title: str
    labels: Labels
    name: Callable[[int], str]
    files: Sequence[Path]
    place: Callable[[int], str] | None = field(default=None, kw_only=True)
    draw: Drawing | None = field(default=None, kw_only=True)
    groups: np.ndarray | None = field(default=None, kw_only=True)
    unreadable: Sequence[str] = field(default=(), kw_only=True)
    channel_names: tuple[str, ...] = field(default=(), kw_only=True)

    def __len__(self) -> int:
        return len(self.labels.values)

    def where(self, index: int) -> str:
        """An image's place, for messages."""
        return self.place(index) if self.place else f"{self.title}, {self.name(index)}"

    def survey(self) -> Survey:
        """Measure the images, to choose their preprocessing."""
        raise NotImplementedError

    def converted(self, settings: Preprocessing) -> Iterator[np.ndarray]:
        """The inputs in batches, as bytes for 0..1 or as float32."""
        raise NotImplementedError

    def arrays(self) -> Iterator[np.ndarray]:
        """Each input as it is in the source, channels first."""
        raise NotImplementedError


# A split is opened only if it is needed, and by then the options may hold the training classes.
SplitReader = Callable[[ReadOptions], RawSplit]
RawSplits = dict[str, SplitReader]


@dataclass
class ArraySplit(RawSplit):
    """Images of one shape and one scale, which `chunks` reads from the start in batches.

    Attributes:
        scale: The values of black and white, if the format settles them.
        converted_by: The preprocessing that the values have been through already.
    """

    chunks: Callable[[], Iterator[np.ndarray]]
    options: ReadOptions
    scale: Range | None = None
    converted_by: Preprocessing | None = None

    def __post_init__(self) -> None:
        if not self.scale:  # a format that settles the scale also settles the layout
            mark_used("channels_last")

    def _batches(self) -> Iterator[np.ndarray]:
        for chunk in self.chunks():
            check_numeric(chunk.dtype, self.title)
            known = self.options
            yield arranged(chunk, self.title, known.dims, known.shape, known.channels_last)

    def arrays(self) -> Iterator[np.ndarray]:
        for batch in self._batches():
            if (before := self.converted_by) and before.dims == 1:
                deviation, mean = np.c_[before.deviation or 1], np.c_[before.mean or 0]
                batch = batch * deviation + mean
            yield from batch

    @cached_property
    def _measured(self) -> tuple[Shape, Range]:
        low, high, start = math.inf, -math.inf, 0
        for batch in self._batches():
            # The first image that is not finite, if there is one, gives the error its place.
            suspect = np.isfinite(batch).all(axis=(1, 2, 3)).argmin()
            seen = extremes(batch, self.where(start + int(suspect)))
            low, high, start = min(low, seen[0]), max(high, seen[1]), start + len(batch)
            if batch.dtype == np.uint8 and high == 255:
                break
        channels, height, width = batch.shape[1:]
        return (channels, height, width), (low, high)

    def survey(self) -> Survey:
        shape, seen = self._measured
        if not self.scale:
            mark_used("pixel_range")
            _note_other_reading(next(self.chunks()).shape[1:], shape, self.options)
        return Survey(shape, None if self.scale else seen)

    def converted(self, settings: Preprocessing) -> Iterator[np.ndarray]:
        if settings.dims == 2:
            return self._converted_images(settings)
        if settings == self.converted_by:
            return self._batches()
        if self.converted_by and settings.dims == 3:
            settings = replace(settings, pixel_range=UNIT, per_scan=False)
        each = enumerate(self.arrays())
        return (convert(settings, values, False, self.where(i))[None] for i, values in each)

    def _converted_images(self, settings: Preprocessing) -> Iterator[np.ndarray]:
        shape, seen = self._measured
        for batch in self._batches():
            scale = self.scale or range_for(
                seen, batch.dtype, settings.pixel_range, self.title, alone=False
            )
            if shape == settings.shape:
                yield rescale(batch, scale)
                continue
            for image in batch:
                pixels = rescale(image[None], scale)[0]
                yield fit_image(pixels, settings.shape, settings.fit, self.title)[None]


@dataclass
class PictureSplit(RawSplit):
    """Inputs that are read one at a time and may differ in size and depth.

    Attributes:
        pixels: An image as [C,H,W], and whether it is an 8-bit picture.
        header: Its height and width, and whether it is anything but an 8-bit picture.
        noun: What one of them is called in messages.
    """

    pixels: Callable[[int], tuple[np.ndarray, bool]]
    header: Callable[[int], tuple[int, int, bool]]
    noun: str = "picture"

    def subset(self, rows: Sequence[int]) -> "PictureSplit":
        """Only these pictures."""
        return replace(
            self,
            labels=self.labels.subset(rows),
            name=lambda index: self.name(rows[index]),
            files=[self.files[row] for row in rows],
            place=lambda index: self.where(rows[index]),
            groups=None if self.groups is None else self.groups[list(rows)],
            pixels=lambda index: self.pixels(rows[index]),
            header=lambda index: self.header(rows[index]),
        )

    def survey(self) -> Survey:
        sample = (
            np.linspace(0, len(self) - 1, min(len(self), _SURVEYED)).round().astype(int).tolist()
        )
        headers = [self.header(index) for index in sample]
        size = typical_size(Counter((height, width) for height, width, _ in headers))
        if any(deep for _, _, deep in headers):
            mark_used("pixel_range")
        all_deep = all(deep for _, _, deep in headers)
        # Deep pictures are all read, since any of them may hold the extremes.
        indices = range(len(self)) if all_deep else sample
        channels, low, high = 1, math.inf, -math.inf
        with ProgressBar(f"Measuring {self.title}", len(indices)) as bar:
            for index in indices:
                pixels, is_8_bit = self.pixels(index)
                if not is_8_bit or _has_colour(pixels):
                    channels = max(channels, len(pixels))
                if all_deep:
                    seen = extremes(pixels, self.where(index))
                    low, high = min(low, seen[0]), max(high, seen[1])
                elif channels > 1:
                    break
                bar.advance(1)
        return Survey((channels, *size), (low, high) if all_deep else None)

    def converted(self, settings: Preprocessing) -> Iterator[np.ndarray]:
        for index in range(len(self)):
            yield convert(settings, *self.pixels(index), self.where(index))[None]

    def arrays(self) -> Iterator[np.ndarray]:
        return (self.pixels(index)[0] for index in range(len(self)))


def _note_other_reading(stored: Shape, image: Shape, options: ReadOptions) -> None:
    """Say so if arrays that pass as images may well be signals or volumes."""
    channels, height, width = image
    if len(stored) == 1 and options.shape is None:
        read = f"Rows of {stored[0]:,} values are read as {height}×{width} images"
        note(f"{read}; if they are signals, give --dims 1.")
    elif len(stored) == 2 and max(stored) >= 8 * min(stored):
        note(f"Arrays of {height}×{width} are read as images; if they are signals, give --dims 1.")
    elif channels > 4 and options.channels_last is None:
        note(f"The images have {channels} channels; if these are slices, give --dims 3.")


def _has_colour(pixels: np.ndarray) -> bool:
    return len(pixels) > 1 and np.ptp(pixels, axis=0).max() > _TINT


def typical_size(sizes: Counter[Shape]) -> Shape:
    """The size of most inputs, or else the median of each side."""
    size, count = sizes.most_common(1)[0]
    if 2 * count > sizes.total():
        return size
    return tuple(map(int, np.median(list(sizes.elements()), axis=0)))


def index_name(index: int) -> str:
    """The name of an image that has only a position, counted from 0."""
    return f"index {index}"


def rows_per_chunk(shape: Sequence[int]) -> int:
    """How many images of an array of this shape to handle at once."""
    return max(1, CHUNK_VALUES // math.prod(shape[1:]))


def array_chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """An array in batches."""
    step = rows_per_chunk(array.shape)
    return (array[start : start + step] for start in range(0, len(array), step))


def stream_chunks(
    file: IO[bytes], shape: Sequence[int], dtype: np.dtype, where: object
) -> Iterator[np.ndarray]:
    """The array that fills the rest of a file, in batches."""
    step, row_bytes = rows_per_chunk(shape), math.prod(shape[1:]) * dtype.itemsize
    for start in range(0, shape[0], step):
        count = min(step, shape[0] - start)
        data = file.read(count * row_bytes)
        if len(data) < count * row_bytes:
            whole = start + len(data) // row_bytes
            raise TorchcapsError(f"{where} is cut short: it holds {whole:,} of {shape[0]:,} rows")
        yield np.frombuffer(data, dtype).reshape(count, *shape[1:])
    if file.read(1):  # reaching the end also makes gzip and zip verify their checksums
        raise TorchcapsError(f"{where} has more data than the {shape[0]:,} rows that it declares")


def check_counts(where: object, images: int, labels: int) -> None:
    """Refuse images and labels that do not pair up."""
    if images != labels:
        raise TorchcapsError(f"{where} has {images:,} images but {labels:,} labels")
