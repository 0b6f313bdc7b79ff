"""How good scores are. A ratio of nothing to nothing is None."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchcaps.inference.scoring import THRESHOLD


class SingleLabel:
    """One class for each image: scores [N, J] go with class indices [N]."""

    selection_metric = "balanced_accuracy"  # Picks the epoch to keep.
    headline_metric, headline_title = "accuracy", "accuracy"

    def answer(self, scores: Tensor) -> Tensor:
        """The labels that the scores stand for."""
        return scores.argmax(1)

    def correct(self, scores: Tensor, labels: Tensor) -> Tensor:
        return self.answer(scores) == labels

    def metrics(self, scores: Tensor, labels: Tensor, names: Sequence[str]) -> dict[str, Any]:
        J = len(names)
        matrix = (labels * J + self.answer(scores)).bincount(minlength=J * J).view(J, J)
        classes = _classes(matrix.diagonal(), matrix.sum(0), matrix.sum(1))
        return _accuracy(self.correct(scores, labels)) | {
            "balanced_accuracy": _mean(each["recall"] for each in classes),
            "classes": dict(zip(names, classes, strict=True)),
            "confusion_matrix": matrix.tolist(),
        }


class MultiLabel:
    """Any number of classes for each image: scores [N, J] go with bool labels [N, J]."""

    selection_metric = "mean_average_precision"
    headline_metric, headline_title = "mean_average_precision", "mAP"

    def answer(self, scores: Tensor) -> Tensor:
        return scores > THRESHOLD

    def correct(self, scores: Tensor, labels: Tensor) -> Tensor:
        return (self.answer(scores) == labels).all(1)

    def metrics(self, scores: Tensor, labels: Tensor, names: Sequence[str]) -> dict[str, Any]:
        chosen = self.answer(scores)
        hits = chosen & labels
        classes = _classes(hits.sum(0), chosen.sum(0), labels.sum(0))
        for each, column, present in zip(classes, scores.T, labels.T, strict=True):
            each["average_precision"] = _average_precision(column, present)
        return _accuracy(self.correct(scores, labels)) | {
            "mean_average_precision": _mean(each["average_precision"] for each in classes),
            "macro_f1": _mean(each["f1"] for each in classes),
            "micro_f1": _ratio(2 * int(hits.sum()), int(chosen.sum() + labels.sum())),
            **_top(scores, labels),
            "classes": dict(zip(names, classes, strict=True)),
        }


def task_for(multi_label: bool) -> SingleLabel | MultiLabel:
    return MultiLabel() if multi_label else SingleLabel()


def correct(scores: Tensor, labels: Tensor) -> Tensor:
    return task_for(labels.dim() == 2).correct(scores, labels)


def measure(scores: Tensor, labels: Tensor, class_names: Sequence[str]) -> dict[str, Any]:
    return task_for(labels.dim() == 2).metrics(scores, labels, class_names)


def _accuracy(right: Tensor) -> dict[str, Any]:
    return {"accuracy": int(right.sum()) / len(right), "count": len(right)}


def _top(scores: Tensor, labels: Tensor) -> dict[str, float | None]:
    """Answers that are each image's k highest scores, where k is its true number of labels."""
    ranked = labels.gather(1, scores.argsort(dim=1, descending=True, stable=True))
    counts = labels.sum(1)
    found = (ranked & (torch.arange(labels.shape[1]) < counts[:, None])).sum(1)
    return {
        "top_k_accuracy": _ratio(int((found == counts)[counts > 0].sum()), int((counts > 0).sum())),
        "top_k_recall": _ratio(int(found.sum()), int(counts.sum())),
    }


def _classes(hits: Tensor, chosen: Tensor, present: Tensor) -> list[dict[str, Any]]:
    return [
        {
            "precision": _ratio(right, said),
            "recall": _ratio(right, count),
            "f1": _ratio(2 * right, said + count),
            "count": count,
        }
        for right, said, count in torch.stack([hits, chosen, present], dim=1).tolist()
    ]


def _average_precision(scores: Tensor, present: Tensor) -> float | None:
    """The mean, over the images of a class, of the precision at that image's score."""
    if not present.any():
        return None
    positives = scores[present].sort().values
    hits = len(positives) - torch.searchsorted(positives, positives)
    chosen = len(scores) - torch.searchsorted(scores.contiguous().sort().values, positives)
    return (hits.double() / chosen).mean().item()


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return _ratio(sum(known), len(known))
