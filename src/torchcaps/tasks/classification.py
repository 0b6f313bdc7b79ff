"""One class for each case."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchcaps.tasks.base import Task, accuracy, class_metrics, mean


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

    def metrics(self, scores: Tensor, labels: Tensor, names: Sequence[str]) -> dict[str, Any]:
        J = len(names)
        matrix = (labels * J + self.answer(scores)).bincount(minlength=J * J).view(J, J)
        classes = class_metrics(matrix.diagonal(), matrix.sum(0), matrix.sum(1))
        return accuracy(self.correct(scores, labels)) | {
            "balanced_accuracy": mean(each["recall"] for each in classes),
            "classes": dict(zip(names, classes, strict=True)),
            "confusion_matrix": matrix.tolist(),
        }
