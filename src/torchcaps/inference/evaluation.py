"""`evaluate`: a model's figures on labelled images."""

import logging
from typing import Any

import torch

from torchcaps.data import load_data
from torchcaps.files import PathLike
from torchcaps.inference.metrics import task_for
from torchcaps.inference.precision import choose_precision
from torchcaps.inference.scoring import opened, own_data, score
from torchcaps.models import Classifier
from torchcaps.progress import ProgressBar
from torchcaps.settings import Count, checked


def evaluate(
    run: PathLike | Classifier,
    data: Any = None,
    *,
    batch_size: int = 128,
    device: str | torch.device = "auto",
    precision: str = "float32",
    progress: bool = True,
    label_column: str | None = None,
    channels_last: bool | None = None,
) -> dict[str, Any]:
    """Scores the test split of the data, or all of it if there is none.

    Labels are matched to the model's classes by name, and images get the model's preprocessing.

    Args:
        run: A run folder, or a model.
        data: Anything that `torchcaps.data.load_data` reads. By default the run's own.
        batch_size: The images in one pass. It does not change the result.
        device: Where a run folder's model is put.
        precision: "float32", "bfloat16", "float16" or "auto".
        progress: Whether to show progress on standard error.
        label_column: As for `load_data`.
        channels_last: As for `load_data`.

    Returns:
        Plain JSON values: `accuracy`, `count`, `split` ("test" or "all"),
        `may_include_training_images`, and under `classes` each name's `precision`, `recall`, `f1`
        and `count`. With one label for each image, also `balanced_accuracy` (the mean recall) and
        `confusion_matrix` (a row for each true class). With several, `mean_average_precision`,
        `macro_f1` and `micro_f1`, and `accuracy` counts the images whose every label is right;
        `top_k_accuracy` and `top_k_recall` take an image's k highest scores for its k labels.

    Examples:
        >>> from torchcaps import create_model
        >>> result = evaluate(create_model("cnn", stem_channels=2), "mnist-sample")
        >>> result["count"], result["split"], result["classes"]["7"]["count"] > 0
        (1000, 'test', True)
    """
    checked("batch_size", Count, batch_size)
    model, preprocessing, place = opened(run, device)
    precision = choose_precision(precision, place)
    loaded = load_data(
        own_data(run) if data is None else data,
        class_names=model.class_names,
        preprocessing=preprocessing,
        multi_label=model.multi_label,
        label_column=label_column,
        channels_last=channels_last,
    )
    split, may_be_seen = loaded.for_evaluation()
    if may_be_seen:
        logging.getLogger("torchcaps").warning(
            "%s has no test split, so all of it is scored. If the model was trained on it, "
            "this includes training images.",
            loaded.source,
        )
    with ProgressBar("Evaluating", len(split), shown=progress) as bar:
        scores = score(
            model, split, batch_size=batch_size, precision=precision, progress=bar.advance
        )
    return task_for(model.multi_label).metrics(scores, split.labels, model.class_names) | {
        "split": "all" if loaded.test is None else "test",
        "may_include_training_images": may_be_seen,
    }
