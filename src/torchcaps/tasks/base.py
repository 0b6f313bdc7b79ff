"""What every task answers. In its metrics, a ratio of nothing to nothing is None."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor


class Task(ABC):
    """The meaning of the labels of N cases, and of their scores [N, J] for J classes."""

    multi_label: ClassVar[bool]
    selection_metric: ClassVar[str]  # Picks the epoch to keep.
    headline_metric: ClassVar[str]
    headline_title: ClassVar[str]

    @abstractmethod
    def present(self, labels: Tensor, classes: int) -> Tensor:
        """Which classes each case has, as bool [N, J]."""

    @abstractmethod
    def pairs(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The case and the class of every label, by case. It needs no table [N, J]."""

    @abstractmethod
    def strata(self, labels: Tensor) -> Tensor:
        """One number for each case [N], which splits and folds keep in proportion."""

    @abstractmethod
    def answer(self, scores: Tensor) -> Tensor:
        """The labels that the scores stand for."""

    @abstractmethod
    def correct(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Whether each case's answer is wholly right [N]."""

    @abstractmethod
    def metrics(self, scores: Tensor, labels: Tensor, names: Sequence[str]) -> dict[str, Any]:
        """The figures of validation and of `evaluate`, as plain JSON values."""

    def ranking(self, scores: Tensor) -> Tensor:
        """What orders the cases for each class's ROC curve [N, J]."""
        return scores

    def class_counts(self, labels: Tensor, classes: int = 0) -> Tensor:
        """How many cases each class has, for at least so many classes."""
        return self.pairs(labels)[1].bincount(minlength=classes)

    def names(self, labels: Tensor, class_names: Sequence[str]) -> list[list[str]]:
        """The names of each case's classes."""
        named: list[list[str]] = [[] for _ in range(len(labels))]
        for case, index in zip(*(each.tolist() for each in self.pairs(labels)), strict=True):
            named[case].append(class_names[index])
        return named


def accuracy(right: Tensor) -> dict[str, Any]:
    return {"accuracy": int(right.sum()) / len(right), "count": len(right)}


def class_metrics(hits: Tensor, chosen: Tensor, present: Tensor) -> list[dict[str, Any]]:
    """From each class's count of right answers, of answers and of cases."""
    return [
        {
            "precision": ratio(right, said),
            "recall": ratio(right, count),
            "f1": ratio(2 * right, said + count),
            "count": count,
        }
        for right, said, count in torch.stack([hits, chosen, present], dim=1).tolist()
    ]


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return ratio(sum(known), len(known))
