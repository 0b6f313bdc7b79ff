"""The figures that `evaluate` and the report give for a model's scores."""

import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from torchcaps.errors import TorchcapsError
from torchcaps.inference.statistics import accuracy_interval, roc_auc
from torchcaps.messages import unknown
from torchcaps.models import Classifier
from torchcaps.tasks import task_of

_YES = {"1", "+1", "1.0", "true", "yes", "positive"}
_NUMBERED = re.compile(r"0*([2-9]|[1-9]\d+)(\.0)?")  # Beside a class 2 or 7, 1 is only a number.


def figures(
    scores: Tensor,
    labels: Tensor,
    names: Sequence[str],
    groups: np.ndarray | None = None,
    positive: int | None = None,
) -> dict[str, Any]:
    """The metrics of validation, with intervals and ROC AUC. `positive` is one of two classes."""
    task = task_of(labels)
    found, right = task.metrics(scores, labels, names), task.correct(scores, labels).numpy()
    found["accuracy_interval"] = list(accuracy_interval(right, groups))
    found["group_count"] = None if groups is None else len(np.unique(groups))
    present = task.present(labels, len(names)).numpy()
    areas = list(map(roc_auc, task.ranking(scores).numpy().T, present.T))
    for each, area in zip(found["classes"].values(), areas, strict=True):
        each["roc_auc"] = area
    known = [area for area in areas if area is not None]
    found["roc_auc"] = fmean(known) if known else None
    if task.multi_label or len(names) != 2:
        return found
    for each, rows in zip(found["classes"].values(), present.T, strict=True):
        own = None if groups is None else groups[rows]
        each["recall_interval"] = list(accuracy_interval(right[rows], own)) if rows.any() else None
    if (positive := _positive_by_name(names) if positive is None else positive) is not None:
        found["positive_class"] = names[positive]
        for key, index in ("sensitivity", positive), ("specificity", 1 - positive):
            each = found["classes"][names[index]]
            found |= {key: each["recall"], f"{key}_interval": each["recall_interval"]}
    return found


def _positive_by_name(names: Sequence[str]) -> int | None:
    """The order of the classes says nothing: "cancer" comes before "normal"."""
    says_so = [name.strip().lower() in _YES for name in names]
    if sum(says_so) != 1 or any(map(_NUMBERED.fullmatch, names)):
        return None
    return says_so.index(True)


def positive_index(model: Classifier, name: str) -> int:
    if model.multi_label or len(model.class_names) != 2:
        raise TorchcapsError("a positive class needs a model that chooses one of two classes")
    if name not in model.class_names:
        raise unknown("class", name, model.class_names)
    return model.class_names.index(name)
