"""`evaluate`: a model's figures on labelled images."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcaps.data_options import ReadingOptions
from torchcaps.devices import host_by_default
from torchcaps.errors import TorchcapsError
from torchcaps.files import PathLike
from torchcaps.inference.cases import open_cases
from torchcaps.inference.precision import choose_precision
from torchcaps.inference.scoring import capped_batch_size, opened, score
from torchcaps.inference.statistics import accuracy_interval, roc_auc
from torchcaps.messages import NOUNS, unknown
from torchcaps.models import Classifier
from torchcaps.progress import ProgressBar
from torchcaps.settings import Count, checked
from torchcaps.tasks import task_of


@host_by_default()
def evaluate(
    run: PathLike | Classifier,
    data: Any = None,
    *,
    batch_size: int = 128,
    device: str | torch.device = "auto",
    precision: str = "float32",
    progress: bool = True,
    positive_class: str | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """Scores the test split of the data, or all of it if there is none.

    Labels are matched to the model's classes by name, and images get the model's preprocessing.

    Args:
        run: A run folder, or a model.
        data: Anything that `torchcaps.data.load_data` reads. By default the run's own.
        batch_size: The most images in one pass. It does not change the result.
        device: Where a run folder's model is put.
        precision: "float32", "bfloat16", "float16" or "auto".
        progress: Whether to show progress on standard error.
        positive_class: Of two classes, the one whose recall is the sensitivity. By default the
            second.
        **reading: Any of the `torchcaps.data.ReadingOptions`, such as `label_column`. By default
            the run's, except that other data than its own is read without `skip_damaged`.

    Returns:
        Plain JSON values: `accuracy`, its 95% `accuracy_interval`, `roc_auc`, `count`, `split`
        ("test" or "all"), `may_include_training_images`, and under `classes` each name's
        `precision`, `recall`, `f1`, `roc_auc` and `count`. With one label for each image, also
        `balanced_accuracy` (the mean recall) and `confusion_matrix` (a row for each true class),
        and with two classes `sensitivity` and `specificity`. With several labels,
        `mean_average_precision`, `macro_f1` and `micro_f1`, and `accuracy` counts the images whose
        every label is right. The manual's page on evaluation lists every key.

    Examples:
        >>> from torchcaps import create_model
        >>> result = evaluate(create_model("cnn", stem_channels=2), "mnist-sample")
        >>> result["count"], result["split"], result["classes"]["7"]["count"] > 0
        (1000, 'test', True)
    """
    checked("batch_size", Count, batch_size)
    options = ReadingOptions.of(reading).given()
    model, _, place = opened(run, device)
    precision, batch_size = choose_precision(precision, place), capped_batch_size(model, batch_size)
    positive = None if positive_class is None else positive_index(model, str(positive_class))
    cases = open_cases(run, data, options)
    split, unit = cases.split, f"{NOUNS[model.config.dims]}s"
    with ProgressBar("Evaluating", len(split), shown=progress, unit=unit) as bar:
        scores = score(
            model, split, batch_size=batch_size, precision=precision, progress=bar.advance
        )
    return figures(scores, split.labels, model.class_names, split.groups, positive) | cases.facts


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
