"""Any number of classes for each case."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchcaps.tasks.base import Task, accuracy, class_metrics, mean, ratio

THRESHOLD = 0.5


class MultiLabel(Task):
    """The labels are bool [N, J], and the answer is every class that scores above `THRESHOLD`."""

    multi_label = True
    selection_metric = "mean_average_precision"
    headline_metric, headline_title = "mean_average_precision", "mAP"

    def present(self, labels: Tensor, classes: int) -> Tensor:
        return labels.bool()

    def pairs(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        cases, classes = labels.nonzero(as_tuple=True)
        return cases, classes

    def strata(self, labels: Tensor) -> Tensor:
        """A case counts for its rarest class, and those without a label form stratum 0."""
        rarest_first = labels.sum(0).argsort(stable=True)
        return torch.where(labels.any(1), labels[:, rarest_first].byte().argmax(1) + 1, 0)

    def answer(self, scores: Tensor) -> Tensor:
        return scores > THRESHOLD

    def correct(self, scores: Tensor, labels: Tensor) -> Tensor:
        return (self.answer(scores) == labels).all(1)

    def metrics(self, scores: Tensor, labels: Tensor, names: Sequence[str]) -> dict[str, Any]:
        chosen = self.answer(scores)
        hits = chosen & labels
        classes = class_metrics(hits.sum(0), chosen.sum(0), labels.sum(0))
        for each, column, present in zip(classes, scores.T, labels.T, strict=True):
            each["average_precision"] = _average_precision(column, present)
        return accuracy(self.correct(scores, labels)) | {
            "mean_average_precision": mean(each["average_precision"] for each in classes),
            "macro_f1": mean(each["f1"] for each in classes),
            "micro_f1": ratio(2 * int(hits.sum()), int(chosen.sum() + labels.sum())),
            **_top(scores, labels),
            "classes": dict(zip(names, classes, strict=True)),
        }


def _top(scores: Tensor, labels: Tensor) -> dict[str, float | None]:
    """Answers that are each case's k highest scores, where k is its true number of labels."""
    ranked = labels.gather(1, scores.argsort(dim=1, descending=True, stable=True))
    counts = labels.sum(1)
    found = (ranked & (torch.arange(labels.shape[1]) < counts[:, None])).sum(1)
    return {
        "top_k_accuracy": ratio(int((found == counts)[counts > 0].sum()), int((counts > 0).sum())),
        "top_k_recall": ratio(int(found.sum()), int(counts.sum())),
    }


def _average_precision(scores: Tensor, present: Tensor) -> float | None:
    """The mean, over the cases of a class, of the precision at that case's score."""
    if not present.any():
        return None
    positives = scores[present].sort().values
    hits = len(positives) - torch.searchsorted(positives, positives)
    chosen = len(scores) - torch.searchsorted(scores.contiguous().sort().values, positives)
    return (hits.double() / chosen).mean().item()
