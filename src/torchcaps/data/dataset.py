"""A data set and its splits."""

import hashlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from torchcaps.data import splitting
from torchcaps.data.axes import as_array
from torchcaps.data.listing import SPLITS
from torchcaps.data.manifest import Drawing, rows_per_chunk
from torchcaps.data.preprocessing import Preprocessing
from torchcaps.data.sample import Shape
from torchcaps.data.transforms.intensity import as_unit
from torchcaps.errors import TorchcapsError
from torchcaps.tasks import Task, task_for

Indices = torch.Tensor | np.ndarray | slice | Sequence[int]
Grouping = Literal["none", "named", "found"]


class Identities(NamedTuple):
    """What each of N cases is recognised by. Empty text stands for what is not stated."""

    content: np.ndarray  # 64 bits for the input as the model gets it, wherever it came from.
    is_blank: np.ndarray
    group: np.ndarray  # As the source states it.
    patient: np.ndarray  # As the case's file states it.
    hint: np.ndarray  # A name that makes no group here, but may have been one in other data.

    @property
    def names(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The columns that hold text."""
        return self.group, self.patient, self.hint

    @property
    def has_names(self) -> bool:
        """Whether any group or patient is stated."""
        return bool((self.group != "").any() or (self.patient != "").any())


class Draw(NamedTuple):
    """Images to train on, from `Split.draw`.

    Attributes:
        images: Float32 [B,C,H,W] in 0..1.
        labels: As in `Split.labels`.
        objects: The class of each of an image's P objects [B,P], where it is made of several.
        targets: Each of those objects alone [B,P,C,H,W].
    """

    images: torch.Tensor
    labels: torch.Tensor
    objects: torch.Tensor | None = None
    targets: torch.Tensor | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """Labelled inputs, ready for a model. `load_data` makes them.

    Attributes:
        task: What the labels mean.
        groups: The name of each case's group [N], such as its patient; None without groups.
            Copies are in one group.

    Examples:
        >>> from torchcaps.data import load_data
        >>> test = load_data("mnist-sample").test
        >>> len(test), tuple(test.images(slice(8)).shape), test.labels.dtype
        (1000, (8, 1, 28, 28), torch.int64)
    """

    task: Task
    _shape: Shape
    # Functions, so that a split that nobody reads is never decoded.
    _labels: Callable[[], np.ndarray]
    _stored: Callable[[np.ndarray], np.ndarray]
    _name: Callable[[int], str]
    _identities: Callable[[], Identities]
    groups: np.ndarray | None = None
    _drawing: Drawing | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Split({len(self)} images of shape {self._shape})"

    @cached_property
    def labels(self) -> torch.Tensor:
        """Class indices, int64 [N]; for multi-label data, bool [N,J]."""
        return torch.from_numpy(self._labels())

    @cached_property
    def identities(self) -> Identities:
        """What copies, groups and the cases that a run has seen are found by."""
        return self._identities()

    def images(self, indices: Indices) -> torch.Tensor:
        """The chosen images, as a new float32 tensor [B,C,H,W] in 0..1.

        Volumes are [B,C,D,H,W] in 0..1, and signals [B,C,L], standardised.
        """
        return torch.from_numpy(as_unit(self._stored(self._rows(indices))))

    @property
    def is_generated(self) -> bool:
        """Whether `draw` makes new images."""
        return self._drawing is not None

    def draw(self, indices: Indices, *, seed: int) -> Draw:
        """The chosen images with their labels; in a generated set, made anew from their digits.

        Examples:
            >>> from torchcaps.data import load_data
            >>> drawn = load_data("multimnist:mnist-sample").train.draw(slice(8), seed=0)
            >>> tuple(drawn.labels.shape), tuple(drawn.objects.shape), tuple(drawn.targets.shape)
            ((8, 10), (8, 2), (8, 2, 1, 36, 36))
        """
        rows, drawing = self._rows(indices), self._drawing
        if drawing is None:
            return Draw(self.images(rows), self.labels[rows])
        targets, objects = map(torch.from_numpy, drawing(rows, seed))
        labels = objects[:, 0]
        if self.task.multi_label:
            labels = torch.zeros_like(self.labels[rows]).scatter_(1, objects, True)
        drawn = Draw(targets.sum(1).clamp_(max=1), labels)
        return drawn if objects.shape[1] == 1 else drawn._replace(objects=objects, targets=targets)

    def name(self, index: int) -> str:
        """An image's file, or its place in a table or an array."""
        return self._name(range(len(self))[operator.index(index)])

    def subset(self, indices: Indices) -> "Split":
        """The chosen images as a split of their own, sharing this one's storage."""
        rows, whole = self._rows(indices), self._drawing
        return replace(
            self,
            _labels=lambda: self.labels.numpy()[rows],
            _stored=lambda chosen: self._stored(rows[chosen]),
            _name=lambda index: self._name(int(rows[index])),
            _identities=lambda: Identities(*(column[rows] for column in self.identities)),
            groups=None if self.groups is None else self.groups[rows],
            _drawing=whole and (lambda chosen, seed: whole(rows[chosen], seed)),
        )

    def batches(self, batch_size: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield (images, labels) in order; the last batch may be smaller."""
        if batch_size < 1:
            raise TorchcapsError(f"the batch size must be at least 1, not {batch_size}")
        for start in range(0, len(self), batch_size):
            rows = slice(start, start + batch_size)
            yield self.images(rows), self.labels[rows]

    def with_inputs(self, shape: Shape, inputs: Callable[[np.ndarray], np.ndarray]) -> "Split":
        """The same cases with other inputs, such as features, which a function gives by row."""
        return replace(self, _shape=shape, _stored=inputs, _drawing=None)

    def _rows(self, indices: Indices) -> np.ndarray:
        if isinstance(indices, slice):
            return self._positions[indices]
        rows = as_array(indices, "the indices")
        if rows.ndim != 1:
            raise IndexError(f"indices must be a row of integers, not of shape {rows.shape}")
        return self._positions[rows if rows.size else slice(0)]

    @cached_property
    def _positions(self) -> np.ndarray:
        return np.arange(len(self))

    def _digest(self, digest: Any) -> None:
        digest.update(ascii((self._shape, tuple(self.labels.shape))).encode())
        digest.update(self.labels.numpy().tobytes())
        if self.groups is not None:
            digest.update(ascii(self.groups.tolist()).encode())
        step = rows_per_chunk(self._shape)
        for start in range(0, len(self), step):
            digest.update(self._stored(self._rows(slice(start, start + step))).tobytes())

    def followed_by(self, other: "Split") -> "Split":
        """The cases of both."""
        count, both = len(self), (self, other)

        def stored(rows: np.ndarray) -> np.ndarray:
            images, mine = np.empty((len(rows), *self._shape), np.float32), rows < count
            images[mine] = as_unit(self._stored(rows[mine]))
            images[~mine] = as_unit(other._stored(rows[~mine] - count))
            return images

        def identities() -> Identities:
            return Identities(*map(np.concatenate, zip(*(s.identities for s in both), strict=True)))

        groups = None
        if self.groups is not None or other.groups is not None:
            alone = np.split(
                np.char.add("case ", np.arange(count + len(other)).astype(str)), [count]
            )
            pairs = zip(both, alone, strict=True)
            groups = np.concatenate([own if s.groups is None else s.groups for s, own in pairs])
        return replace(
            self,
            _labels=lambda: torch.cat([self.labels, other.labels]).numpy(),
            _stored=stored,
            _name=lambda index: self._name(index) if index < count else other._name(index - count),
            _identities=identities,
            groups=groups,
            _drawing=None,
        )


@dataclass(frozen=True, kw_only=True)
class Data:
    """The splits of a source, with the classes and the preprocessing that they share.

    Attributes:
        train: The training split, or everything if the source is not split.
        validation: The source's own validation split, if any; see `with_validation`.
        test: The test split, if any.
        class_names: What the labels' indices or columns stand for.
        multi_label: Whether an image has any number of labels, and not exactly one.
        preprocessing: How the images were converted.
        source: The path or the name that was loaded.
        summary: A few lines on how the source was read: where its labels came from, and what was
            not used.
        ignored_options: The keywords of `load_data` that came with a run's classes and
            preprocessing, and do not apply to this source.
        grouping: Which groups count: "found" for all that the data shows; "none"; or "named" for
            only those that an option or an array names, as some stored runs need. While it is
            "pending", as with a run's classes and preprocessing, the splits may still share some.

    Examples:
        >>> from torchcaps.data import load_data
        >>> data = load_data("mnist-sample").with_validation(0.1, seed=0)
        >>> len(data.train), len(data.validation), len(data.test)
        (3600, 400, 1000)
    """

    train: Split | None
    validation: Split | None
    test: Split | None
    class_names: tuple[str, ...]
    multi_label: bool
    preprocessing: Preprocessing
    source: str
    summary: tuple[str, ...] = ()
    ignored_options: tuple[str, ...] = ()
    grouping: Grouping | Literal["pending"] = "found"

    @property
    def task(self) -> Task:
        """What the labels mean."""
        return task_for(self.multi_label)

    @property
    def splits(self) -> dict[str, Split]:
        """Those that there are, by their names."""
        return {name: split for name in SPLITS if (split := getattr(self, name)) is not None}

    def fingerprint(self) -> str:
        """A hash of the class names and of every training and validation pixel, label and group.

        It does not depend on where the files lie, nor on a test split that shares nothing.
        """
        digest = hashlib.sha256(ascii(self.class_names).encode())
        for split in (self.train, self.validation):
            if split is not None:
                split._digest(digest)
            digest.update(b"|")
        return digest.hexdigest()[:32]

    def with_validation(self, fraction: float, *, seed: int, limit: int | None = None) -> "Data":
        """Set aside a share of each class, unless the source has its own validation split.

        Groups are taken whole, one at least of every class that can spare one, so with groups the
        share is only approximate.

        Args:
            fraction: The share of the training images, at least 0 and below 1.
            seed: Decides which images are taken.
            limit: The most images to take.

        Returns:
            Data in which every class keeps a training image. Its `validation` is None if
            `fraction` is 0 or no image can be spared.
        """
        if not 0 <= fraction < 1:
            raise TorchcapsError(f"the validation share must be from 0 to below 1, not {fraction}")
        if self.validation is not None or self.train is None or fraction == 0:
            return self
        return self.validating(self.validation_mask(fraction, seed, limit))

    def validation_mask(self, fraction: float, seed: int, limit: int | None) -> np.ndarray:
        """The training images that `with_validation` takes, as bool [N]."""
        assert self.train is not None
        count = max(1, round(fraction * len(self.train)))
        count = count if limit is None else min(count, limit)
        labels, groups = self.train.labels, self.train.groups
        if groups is None:
            return splitting.hold_out(self.task, labels, count, seed)
        return splitting.hold_out_groups(
            self.task, labels, groups, count, limit, seed, every_class=self.grouping != "named"
        )

    def validating(self, taken: np.ndarray) -> "Data":
        """The data with the marked training images, if there are any, as its validation split."""
        if self.train is None or not taken.any():
            return self
        return replace(self, train=self.train.subset(~taken), validation=self.train.subset(taken))

    def without_groups(self) -> "Data":
        """The same data as if it had no groups, also in its fingerprint."""
        splits: dict[str, Any] = {n: replace(s, groups=None) for n, s in self.splits.items()}
        return replace(self, **splits, grouping="none")

    def fold_indices(self, count: int, *, seed: int) -> list[np.ndarray]:
        """The rows of each of `folds`, among the training images and then the validation images."""
        if count < 2:
            raise TorchcapsError(f"there must be at least 2 folds, not {count}")
        splits = [split for split in (self.train, self.validation) if split is not None]
        if not splits:
            raise TorchcapsError(f"{self.source} has no training images to divide into folds")
        if splits[0].is_generated:
            raise TorchcapsError(f"{self.source} is generated, so its folds would share digits")
        stated = {s.groups is not None and (s.identities.group != "").any() for s in splits}
        if len(stated) > 1:
            raise TorchcapsError(
                f"{self.source}: folds need groups for both the training and the validation "
                "images, or for neither"
            )
        pool = self._pooled()
        folds = splitting.assign_folds(
            self.task, pool.labels, pool.groups, self.class_names, count, seed
        )
        return [np.flatnonzero(folds == fold) for fold in range(count)]

    def folds(self, count: int, *, seed: int) -> list["Data"]:
        """Divide the training and validation images for cross-validation.

        The folds have similar shares of each class, and no group lies in two of them. The source's
        own test split is in none.

        Returns:
            For each fold, data with that fold as `test`, the rest as `train` and no `validation`.

        Raises:
            TorchcapsError: A class has fewer images, or groups, than there are folds.

        Examples:
            >>> from torchcaps.data import load_data
            >>> [len(fold.test) for fold in load_data("mnist-sample").folds(4, seed=0)]
            [1000, 1000, 1000, 1000]
        """
        held_out, pool = self.fold_indices(count, seed=seed), self._pooled()
        rest = [pool.subset(np.delete(np.arange(len(pool)), fold)) for fold in held_out]
        return [
            replace(self, train=train, validation=None, test=pool.subset(fold))
            for train, fold in zip(rest, held_out, strict=True)
        ]

    def for_evaluation(self) -> tuple[Split, bool]:
        """The test split, else everything; and whether training images may be among them."""
        if self.test is not None:
            return self.test, False
        return self._pooled(), self.train is not None

    def _pooled(self) -> Split:
        splits = [split for split in (self.train, self.validation) if split is not None]
        return splits[0] if len(splits) == 1 else splits[0].followed_by(splits[1])
