"""`evaluate`: a model's figures on labelled images."""

from typing import Any

import torch

from torchcaps.data_options import ReadingOptions
from torchcaps.devices import host_by_default
from torchcaps.errors import TorchcapsError
from torchcaps.files import PathLike
from torchcaps.inference.cases import open_cases
from torchcaps.inference.figures import figures, positive_index
from torchcaps.inference.precision import choose_precision
from torchcaps.inference.scoring import capped_batch_size, opened, score
from torchcaps.inference.unseen import SplitName
from torchcaps.messages import NOUNS
from torchcaps.models import Classifier
from torchcaps.progress import ProgressBar
from torchcaps.settings import Count, checked


@host_by_default()
def evaluate(
    run: PathLike | Classifier,
    data: Any = None,
    *,
    split: SplitName | None = None,
    batch_size: int = 128,
    device: str | torch.device = "auto",
    precision: str = "float32",
    progress: bool = True,
    positive_class: str | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """Scores the test split of the data, else its validation split, else all of it.

    Cases that the weights were trained on are left out, with their copies and their groups.
    Labels are matched to the model's classes by name, and images get the model's preprocessing.

    Args:
        run: A run folder, or a model.
        data: Anything that `torchcaps.data.load_data` reads. By default the run's own.
        split: "train", "validation", "test" or "all". Only "train" and "all" score what the weights
            were trained on.
        batch_size: The most images in one pass. It does not change the result.
        device: Where a run folder's model is put.
        precision: "float32", "bfloat16", "float16" or "auto".
        progress: Whether to show progress on standard error.
        positive_class: Of two classes, the one whose recall is the sensitivity. By default one
            named 1, true, yes or positive; without one, no sensitivity is given.
        **reading: Any of the `torchcaps.data.ReadingOptions`, such as `label_column`. By default
            the run's, except that other data than its own is read without `skip_damaged`.

    Returns:
        Plain JSON values: `accuracy`, its 95% `accuracy_interval`, `roc_auc`, `count`, `split`,
        `left_out_count`, `picked_weights`, and under `classes` each name's
        `precision`, `recall`, `f1`, `roc_auc` and `count`. With one label for each image, also
        `balanced_accuracy` (the mean recall) and `confusion_matrix` (a row for each true class),
        and with a positive class `sensitivity` and `specificity`. With several labels,
        `mean_average_precision`, `macro_f1` and `micro_f1`, and `accuracy` counts the images whose
        every label is right. The manual's page on evaluation lists every key.

    Raises:
        TorchcapsError: The weights have seen every case, or the data cannot be used.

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
    cases = open_cases(run, data, options, split)
    if not cases.can_be_scored:
        raise TorchcapsError(cases.why_none())
    cases.announce()
    chosen, unit = cases.split, f"{NOUNS[model.config.dims]}s"
    with ProgressBar("Evaluating", len(chosen), shown=progress, unit=unit) as bar:
        scores = score(
            model, chosen, batch_size=batch_size, precision=precision, progress=bar.advance
        )
    return figures(scores, chosen.labels, model.class_names, chosen.groups, positive) | cases.facts
