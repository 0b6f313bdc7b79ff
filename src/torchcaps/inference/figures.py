"""The figures that `evaluate` and the report give for a model's scores."""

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


def figures(
    scores: Tensor,
    labels: Tensor,
    names: Sequence[str],
    groups: np.ndarray | None = None,
    positive: int | None = None,
) -> dict[str, Any]:
    """The metrics of validation, with intervals and ROC AUC. Of two classes, 1 is `positive`."""
    task = task_of(labels)
    found, right = task.metrics(scores, labels, names), task.correct(scores, labels).numpy()
    found["accuracy_interval"] = list(accuracy_interval(right, groups))
    found["group_count"] = None if groups is None else len(np.unique(groups))
    present = task.present(labels, len(names)).numpy()
    areas = list(map(roc_auc, scores.numpy().T, present.T))
    for each, area in zip(found["classes"].values(), areas, strict=True):
        each["roc_auc"] = area
    known = [area for area in areas if area is not None]
    found["roc_auc"] = fmean(known) if known else None
    if not task.multi_label and len(names) == 2:
        positive = 1 if positive is None else positive
        found["positive_class"] = names[positive]
        for key, index in ("sensitivity", positive), ("specificity", 1 - positive):
            rows = present[:, index]
            found[key] = found["classes"][names[index]]["recall"]
            found[f"{key}_interval"] = (
                list(accuracy_interval(right[rows], None if groups is None else groups[rows]))
                if rows.any()
                else None
            )
    return found


def positive_index(model: Classifier, name: str) -> int:
    if model.multi_label or len(model.class_names) != 2:
        raise TorchcapsError("a positive class needs a model that chooses one of two classes")
    if name not in model.class_names:
        raise unknown("class", name, model.class_names)
    return model.class_names.index(name)
