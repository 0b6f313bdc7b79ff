"""One class for each case."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchcaps.tasks.base import Task, accuracy, class_metrics, mean

MAX_MATRIX_CLASSES = 1000  # A confusion matrix of 10,000 would take gigabytes.


class Classification(Task):
    """The labels are class indices [N], and the answer is the highest score."""

    multi_label = False
    selection_metric = "balanced_accuracy"
    headline_metric, headline_title = "accuracy", "accuracy"

    def present(self, labels: Tensor, classes: int) -> Tensor:
        return labels[:, None] == torch.arange(classes, device=labels.device)

    def pairs(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        return torch.arange(len(labels), device=labels.device), labels

    def strata(self, labels: Tensor) -> Tensor:
        return labels

    def answer(self, scores: Tensor) -> Tensor:
        return scores.argmax(1)

    def correct(self, scores: Tensor, labels: Tensor) -> Tensor:
        return self.answer(scores) == labels

    def ranking(self, scores: Tensor) -> Tensor:
        """Of two classes, the log odds: two capsules' lengths need not sum to 1."""
        if scores.shape[1] != 2:
            return scores
        logs = scores.double().clamp(min=torch.finfo(torch.double).tiny).log()
        return logs - logs.flip(1)

    def metrics(self, scores: Tensor, labels: Tensor, names: Sequence[str]) -> dict[str, Any]:
        J, said = len(names), self.answer(scores)
        right = said == labels
        counts = (each.bincount(minlength=J) for each in (labels[right], said, labels))
        classes, matrix = class_metrics(*counts), None
        if J <= MAX_MATRIX_CLASSES:
            matrix = (labels * J + said).bincount(minlength=J * J).view(J, J).tolist()
        return accuracy(right) | {
            "balanced_accuracy": mean(each["recall"] for each in classes),
            "classes": dict(zip(names, classes, strict=True)),
            "confusion_matrix": matrix,
            "confusions": [
                [names[true], names[given], count]
                for true, given, count in confusions(labels.tolist(), said.tolist())
            ],
        }


def confusions(true: Iterable[int], said: Iterable[int]) -> list[tuple[int, int, int]]:
    """Each (true class, other class that was said, count), the commonest first."""
    pairs = sorted(pair for pair in zip(true, said, strict=True) if pair[0] != pair[1])
    return [(*pair, count) for pair, count in Counter(pairs).most_common()]
