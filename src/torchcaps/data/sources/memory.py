"""Sources that are Python objects: arrays, lists, torch data sets and loaded splits."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset

from torchcaps.data import labels, limits
from torchcaps.data.damage import listed
from torchcaps.data.kinds import NOUNS
from torchcaps.data.parts import (
    ArraySplit,
    PictureSplit,
    RawSplit,
    ReadOptions,
    array_chunks,
    check_counts,
    index_name,
    rows_per_chunk,
)
from torchcaps.data.pixels import UNIT, as_array
from torchcaps.data.preprocessing import input_values
from torchcaps.data.splits import Data, Split
from torchcaps.data.spool import Spool
from torchcaps.data.summary import mark_used, note
from torchcaps.errors import TorchcapsError
from torchcaps.progress import ProgressBar


def read_pair(images: Any, answers: Any, title: str, options: ReadOptions) -> RawSplit:
    """An array or a list of images, and their labels."""
    if not hasattr(answers, "__len__") or isinstance(answers, str):
        raise TorchcapsError(f"{title}: the labels must be an array or a list, not {answers!r}")
    if isinstance(images, list | tuple):
        check_counts(title, len(images), len(answers))
        return _read_items(zip(images, answers, strict=True), len(images), title, options)
    note(f"{options.kind.title()}s and labels from arrays.")
    array = as_array(images, title)
    limits.check_array(title, array.shape, array.itemsize, streamed=True, dims=options.dims)
    found = _labels(answers, title)
    check_counts(title, len(array), len(found.values))
    return ArraySplit(title, found, index_name, [], partial(array_chunks, array), options)


def read_triple(
    images: Any, answers: Any, groups: Any, title: str, options: ReadOptions
) -> RawSplit:
    """Images, their labels and their groups."""
    if groups is None:
        return read_pair(images, answers, title, options)
    where = f"the groups of {title}"
    if isinstance(groups, list | tuple):  # as objects, or NaN among text would become a name
        groups = np.fromiter((g.tolist() if hasattr(g, "tolist") else g for g in groups), object)
    names = labels.group_names(as_array(groups, where), len(images), where)
    if not isinstance(images, list | tuple):
        return replace(read_pair(images, answers, title, options), groups=names)
    check_counts(title, len(images), len(answers))
    return _read_items(zip(images, answers, strict=True), len(images), title, options, names)


def _labels(answers: Any, title: str) -> labels.Labels:
    if isinstance(answers, list | tuple):
        answers = [label.tolist() if hasattr(label, "tolist") else label for label in answers]
        if all(isinstance(label, list | tuple | set) for label in answers) and all(
            isinstance(name, str) for label in answers for name in label
        ):
            sets = [[labels.clean_name(name) for name in label] for label in answers]
            return labels.from_name_sets(sets, title)
        if any(isinstance(label, str) for label in answers):  # or NaN would become a name
            answers = np.fromiter(answers, object)
    return labels.from_array(as_array(answers, f"the labels of {title}"), title)


def read_dataset(dataset: Any, title: str, options: ReadOptions) -> RawSplit:
    """A torch data set, read once; its `classes`, if it has them, name its labels."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raw = _read_items(dataset, 0, title, options)
    else:
        count = len(dataset)
        raw = _read_items((dataset[index] for index in range(count)), count, title, options)
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    classes = getattr(dataset, "classes", None)
    if isinstance(classes, list | tuple):
        raw.labels = labels.renamed(raw.labels, classes) or raw.labels
    return raw


def _read_items(
    items: Iterable[Any],
    count: int,
    title: str,
    options: ReadOptions,
    groups: np.ndarray | None = None,
) -> RawSplit:
    note(f"{options.kind.title()}s and labels from Python objects, each read once.")
    spool, answers, files, are_8_bit, rows, unreadable = Spool(), [], {}, [], [], []
    with ProgressBar(f"Reading {title}", count) as bar:
        for index, item in enumerate(items):
            where = f"{title}, {index_name(index)}"
            if isinstance(item, Mapping) and {"image", "label"} <= item.keys():
                item = item["image"], item["label"]
            if not isinstance(item, tuple | list) or len(item) != 2:
                raise TorchcapsError(f"{where} is a {type(item).__name__}, not (image, label)")
            image, label = item
            if isinstance(image, str | os.PathLike):
                files[index] = str(image)
                try:
                    pixels, is_8_bit = input_values(Path(image), where, options.dims, options.shape)
                except TorchcapsError as error:
                    unreadable.append(str(error))
                    continue
            else:
                pixels, is_8_bit = input_values(
                    image, where, options.dims, options.shape, options.channels_last
                )
                if not isinstance(image, Image.Image):
                    mark_used("channels_last")
            rows.append(index)
            spool.append(pixels)
            are_8_bit.append(is_8_bit)
            answers.append(label.tolist() if hasattr(label, "tolist") else label)
            bar.advance(1)
    if not answers:
        raise TorchcapsError(listed(unreadable) or f"{title} has no images")

    def name(index: int) -> str:
        return files.get(rows[index]) or index_name(rows[index])

    return PictureSplit(
        title,
        _labels(answers, title),
        name,
        [],
        pixels=lambda index: (spool[index], are_8_bit[index]),
        header=lambda index: (spool.shape(index)[1], spool.shape(index)[2], not are_8_bit[index]),
        groups=None if groups is None else groups[rows],
        unreadable=unreadable,
        noun=NOUNS[options.dims],
    )


def read_split(split: Split, data: Data, options: ReadOptions) -> RawSplit:
    """A loaded split, to be given other classes or another preprocessing."""

    def chunks() -> Iterator[np.ndarray]:
        for images, _ in split.batches(rows_per_chunk((0, *data.preprocessing.shape))):
            yield images.numpy()

    found = labels.Labels(split.labels.numpy(), data.class_names)
    layout = replace(options, channels_last=False)
    raw = ArraySplit(data.source, found, split.name, [], chunks, layout, UNIT, data.preprocessing)
    return replace(raw, draw=split._drawing(), groups=split.groups)
