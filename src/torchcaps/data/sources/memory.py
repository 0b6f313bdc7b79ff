"""Sources that are Python objects: arrays, lists, torch data sets and loaded splits."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset

from torchcaps.data import damage, labels, limits
from torchcaps.data.axes import as_array
from torchcaps.data.dataset import Data, Split
from torchcaps.data.io.formats import UnreadableError
from torchcaps.data.io.objects import as_sample
from torchcaps.data.manifest import Manifest, Stack, index_name, rows_per_chunk
from torchcaps.data.request import Request
from torchcaps.data.sample import UNIT, Sample
from torchcaps.data.spool import Spool
from torchcaps.errors import TorchcapsError
from torchcaps.progress import ProgressBar

_NO_VALUES = np.empty(0)


class _SpooledSamples(Sequence[Sample]):
    """A list of samples whose values wait on disk once they are many."""

    def __init__(self) -> None:
        self._values, self._rest = Spool(), list[Sample]()

    def append(self, sample: Sample) -> None:
        self._values.append(sample.values)
        self._rest.append(replace(sample, values=_NO_VALUES))

    def __len__(self) -> int:
        return len(self._rest)

    def __getitem__(self, index: Any) -> Any:
        return replace(self._rest[index], values=self._values[index])


def read_arrays(
    title: str, request: Request, images: Any, answers: Any, groups: Any = None
) -> Manifest:
    """An array or a list of inputs, their labels and any groups."""
    if not hasattr(answers, "__len__") or isinstance(answers, str):
        raise TorchcapsError(f"{title}: the labels must be an array or a list, not {answers!r}")
    _refuse_mask(title, images, answers, has_groups=groups is not None)
    if groups is not None:
        where = f"the groups of {title}"
        if isinstance(groups, list | tuple):  # as objects, or NaN among text would become a name
            groups = np.fromiter(map(_plain, groups), object)
        groups = labels.group_names(as_array(groups, where), len(images), where)
    if isinstance(images, list | tuple):
        if len(images) != len(answers):
            raise TorchcapsError(f"{title} has {len(images):,} inputs but {len(answers):,} labels")
        return _read_items(zip(images, answers, strict=True), len(images), title, request, groups)
    array = as_array(images, title)
    limits.check_array(title, array.shape, array.itemsize, streamed=True, dims=request.dims)
    return Manifest(
        title=title,
        inputs=Stack.of(array),
        labels=_labels(answers, title),
        groups=groups,
        notes=(f"{request.noun.title()}s and labels from arrays.",),
    )


def _refuse_mask(title: str, images: Any, answers: Any, *, has_groups: bool) -> None:
    """In (tokens, mask, y), the mask would pass for a column for each class, and y for groups."""
    try:
        shape, marks = tuple(np.shape(images[0])), as_array(answers, title)
    except (TypeError, ValueError, LookupError, RuntimeError, TorchcapsError):
        return  # reading them names the fault
    if marks.ndim != 2 or marks.dtype.kind not in "buif" or marks.shape[1] not in shape:
        return
    if marks.shape[1] <= 4 or (marks.sum(axis=1) == 1).all():
        return
    steps = np.diff(marks.astype(bool).view(np.int8))
    is_padding = (steps <= 0).all() or (steps >= 0).all()
    if is_padding or (has_groups and shape == marks.shape[1:]):
        raise TorchcapsError(
            f"{title}: the second array has a value for each position of an input, like a mask; "
            "pass (inputs, labels) or (inputs, labels, groups). If it does hold labels, give "
            "them as lists of names"
        )


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _labels(answers: Any, title: str) -> labels.Labels:
    if isinstance(answers, list | tuple):
        answers = list(map(_plain, answers))
        if all(isinstance(label, list | tuple | set) for label in answers) and all(
            isinstance(name, str) for label in answers for name in label
        ):
            sets = [[labels.clean_name(name) for name in label] for label in answers]
            return labels.from_name_sets(sets, title)
        if any(isinstance(label, str) for label in answers):  # or NaN would become a name
            answers = np.fromiter(answers, object)
    return labels.from_array(as_array(answers, f"the labels of {title}"), title)


def read_dataset(dataset: Any, title: str, request: Request) -> Manifest:
    """A torch data set, read once; its `class_to_idx` or `classes` name its labels."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        found = _read_items(dataset, 0, title, request)
    else:
        count = len(dataset)
        found = _read_items((dataset[index] for index in range(count)), count, title, request)
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    numbers, classes = getattr(dataset, "class_to_idx", None), getattr(dataset, "classes", None)
    if isinstance(numbers, Mapping):  # the labels follow it, whatever the order of `classes`
        names = {number: name for name, number in numbers.items()}
        names = names if len(names) == len(numbers) else {}
    else:
        names = dict(enumerate(classes)) if isinstance(classes, list | tuple) else {}
    assert found.labels is not None
    return replace(found, labels=labels.renamed(found.labels, names) or found.labels)


def _read_items(
    items: Iterable[Any], count: int, title: str, request: Request, groups: np.ndarray | None = None
) -> Manifest:
    samples, answers, rows, names, missing = _SpooledSamples(), [], [], [], []
    used: set[str] = set()
    with ProgressBar(f"Reading {title}", count) as bar:
        for index, item in enumerate(items):
            where = f"{title}, {index_name(index)}"
            if isinstance(item, Mapping) and {"image", "label"} <= item.keys():
                item = item["image"], item["label"]
            if not isinstance(item, tuple | list) or len(item) != 2:
                raise TorchcapsError(f"{where} is a {type(item).__name__}, not (image, label)")
            image, label = item
            is_file = isinstance(image, str | os.PathLike)
            try:
                samples.append(as_sample(Path(image) if is_file else image, where, request))
            except UnreadableError as error:
                missing.append(str(error))
                continue
            if not is_file and not isinstance(image, Image.Image):
                used.add("channels_last")
            rows.append(index)
            names.append(str(image) if is_file else index_name(index))
            answers.append(_plain(label))
            bar.advance(1)
    if not answers:
        damage.report(missing, request.noun, skips=False, any_sound=False)
        raise TorchcapsError(f"{title} has no {request.noun}s")
    return Manifest(
        title=title,
        inputs=samples,
        labels=_labels(answers, title),
        groups=None if groups is None else groups[rows],
        name=names.__getitem__,
        missing=missing,
        notes=(f"{request.noun.title()}s and labels from Python objects, each read once.",),
        used_options=frozenset(used),
    )


def read_split(split: Split, data: Data) -> Manifest:
    """A loaded split, to be given other classes or another preprocessing."""
    before = data.preprocessing

    def chunks() -> Iterator[np.ndarray]:
        for inputs, _ in split.batches(rows_per_chunk(before.shape)):
            yield before.standardise.invert(inputs.numpy()) if before.dims == 1 else inputs.numpy()

    return Manifest(
        title=data.source,
        inputs=Stack(len(split), chunks, channels_last=False, scale=UNIT),
        labels=labels.Labels(split.labels.numpy(), data.class_names),
        groups=split.groups,
        name=split.name,
        draw=split._drawing,
        notes=data.summary,
    )
