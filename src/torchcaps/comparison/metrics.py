"""Each metric as a weighted mean over the held-out cases, so that one interval serves them all."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from torchcaps.comparison.design import Design
from torchcaps.comparison.intervals import interval
from torchcaps.errors import TorchcapsError
from torchcaps.inference.statistics import accuracy_interval, difference_interval

Metric = Literal["accuracy", "balanced-accuracy", "roc-auc"]

TITLES = {"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy", "roc_auc": "ROC AUC"}
_EVEN = 4 / 3  # The most that the largest class may be of the smallest; MNIST's is 1.27.


class Terms(NamedTuple):
    """Values [seeds, cases] and weights [cases] whose weighted mean is a metric."""

    values: np.ndarray
    weights: np.ndarray
    overlap: float = 1.0  # Multiplies Nadeau and Bengio's term for what folds share.

    def mean(self) -> float:
        return float(np.average(self.values, 1, self.weights).mean())

    def interval(self, design: Design) -> list[float]:
        return interval(self.values, design, accuracy_interval, 0.0, self.weights, self.overlap)

    def gain(self, first: "Terms", design: Design) -> tuple[float, list[float]]:
        """The difference from the first row on the same cases, and its interval."""
        gains = self.values - first.values
        ends = interval(gains, design, difference_interval, -1.0, self.weights, self.overlap)
        return self._replace(values=gains).mean(), ends


def chosen_metric(asked: Metric | None, design: Design) -> str:
    """The key of the figure to judge by. Accuracy would reward ignoring a rare class."""
    data, labels = design.data, design.cases.labels
    sizes = data.task.class_counts(labels)
    sizes = sizes[sizes > 0]
    if asked is None:
        is_even = data.multi_label or sizes.max() <= _EVEN * sizes.min()
        return "accuracy" if is_even else "balanced_accuracy"
    if asked == "balanced-accuracy" and data.multi_label:
        raise TorchcapsError(
            "balanced accuracy needs one label for each case: use --metric roc-auc"
        )
    if asked == "roc-auc" and (sizes == len(labels)).all():
        raise TorchcapsError("ROC AUC needs held-out cases of two classes: use --metric accuracy")
    return asked.replace("-", "_")


def by_seed(design: Design, parts: Iterable[np.ndarray]) -> np.ndarray:
    """[seeds, cases], from what each trial found for its own cases."""
    table = np.zeros((len(design.seeds), len(design.cases)))
    for trial, part in zip(design.trials, parts, strict=True):
        table[design.seeds.index(trial.seed), trial.rows] = part
    return table


def balanced(hits: np.ndarray, labels: np.ndarray) -> Terms:
    """Every class has the same say."""
    sizes = np.bincount(labels)
    return Terms(hits, len(labels) / np.count_nonzero(sizes) / sizes[labels])


def placements(scores: np.ndarray, present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """DeLong's share of the other side's cases that each case is rightly ranked against.

    Returns each case's weighted shares and its weight, which sum to the classes' mean ROC AUC and
    to 1. Both arguments are [N, J].
    """
    sums, weights = np.zeros((2, len(scores)))
    for label in np.flatnonzero(present.any(0) & ~present.all(0)):
        for side, sign in (present[:, label], 1), (~present[:, label], -1):
            own, others = sign * scores[side, label], np.sort(sign * scores[~side, label])
            beaten = others.searchsorted(own, "left") + others.searchsorted(own, "right")
            sums[side] += beaten / (2 * len(others) * len(own))
            weights[side] += 1 / len(own)
    total = weights.sum() or 1
    # Either side's mean is the whole area, so a case moves it twice as far as its weight says.
    return (2 * sums - sums.sum() / total * weights) / total, weights / total


def areas(design: Design, placed: Sequence[tuple[np.ndarray, np.ndarray]]) -> Terms:
    """The trainings' mean ROC AUC. Scores of different trainings are never ranked together."""
    sums, weights = (by_seed(design, parts) for parts in zip(*placed, strict=True))
    totals = weights.sum(1, keepdims=True)
    area, shared = sums.sum(1, keepdims=True) / totals, (weights / totals).mean(0)
    moves = (sums - area * weights) / totals
    values = area + moves / np.where(shared > 0, shared, 1)
    # Near chance, the folds' areas agree more than their accuracies do.
    return Terms(values, shared * len(shared), overlap=1.5)
