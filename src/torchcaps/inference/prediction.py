"""`predict`: labels and scores for pictures."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchcaps.data import Preprocessing, find_images, read_image
from torchcaps.errors import TorchcapsError
from torchcaps.files import PathLike
from torchcaps.inference.scoring import THRESHOLD, finite, opened
from torchcaps.messages import format_list, warn
from torchcaps.models import Classifier, Output
from torchcaps.models.base import evaluating
from torchcaps.progress import ProgressBar
from torchcaps.settings import Count, checked


def predict(
    run: PathLike | Classifier,
    images: Any,
    *,
    invert: bool = False,
    capsules: bool = False,
    batch_size: int = 128,
    device: str | torch.device = "auto",
    progress: bool = True,
) -> list[dict[str, Any]]:
    """Labels pictures, after the run's own preprocessing.

    A warning names pictures that are dark on light when the model learned light on dark, or the
    reverse.

    Args:
        run: A run folder, or a model.
        images: A file, a folder, a PIL image or one image as an array; or a list of these.
        invert: Whether light and dark change places first.
        capsules: Whether to add each class's capsule vector.
        batch_size: The images in one pass.
        device: Where a run folder's model is put.
        progress: Whether to show progress on standard error.

    Returns:
        For each picture, plain JSON values: `path` (None for one in memory), the best `label`,
        its `score`, and all `scores` by class name. A multi-label model adds `labels`, the
        classes that score above 0.5; `capsules=True` adds `capsules` by class name.

    Examples:
        >>> from PIL import Image
        >>> from torchcaps import create_model
        >>> [result] = predict(create_model("cnn"), Image.new("RGB", (64, 48)))
        >>> result["score"] == result["scores"][result["label"]]
        True
    """
    checked("batch_size", Count, batch_size)
    model, preprocess, place = opened(run, device)
    sources = _listed(images)
    results: list[dict[str, Any]] = []
    inverted: list[str] = []
    with evaluating(model), ProgressBar("Predicting", len(sources), shown=progress) as bar:
        for start in range(0, len(sources), batch_size):
            chunk = sources[start : start + batch_size]
            batch = [_converted(source, preprocess, invert) for source in chunk]
            for index, (source, image) in enumerate(zip(chunk, batch, strict=True), start):
                if preprocess.looks_inverted(image):
                    inverted.append(str(source) if isinstance(source, Path) else f"image {index}")
            results += _results(model, chunk, model(torch.stack(batch).to(place)), capsules)
            bar.advance(len(chunk))
    if inverted:
        learned, seen = ("light", "dark") if preprocess.background == "dark" else ("dark", "light")
        advice = "without --invert" if invert else "with --invert (invert=True)"
        warn(
            f"the model learned {learned} on {seen}, but got {seen} on {learned} in "
            f"{format_list(inverted)}: try {advice}"
        )
    return results


def _listed(images: Any) -> list[Any]:
    several = isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4
    sources: list[Any] = []
    for given in images if several or hasattr(images, "__next__") else [images]:
        sources += find_images(given) if isinstance(given, str | os.PathLike) else [given]
    return sources


def _converted(source: Any, preprocess: Preprocessing, invert: bool) -> Tensor:
    if not isinstance(source, Path):
        return preprocess(source, invert=invert)
    picture = read_image(source)
    try:
        return preprocess(picture, invert=invert)
    except TorchcapsError as error:
        raise TorchcapsError(f"{source}: {error}") from error


def _results(
    model: Classifier, sources: Sequence[Any], out: Output, capsules: bool
) -> list[dict[str, Any]]:
    results = []
    for source, row in zip(sources, finite(out.scores).tolist(), strict=True):
        scores = dict(zip(model.class_names, row, strict=True))
        label = max(scores, key=scores.__getitem__)
        path = str(source) if isinstance(source, Path) else None
        results.append({"path": path, "label": label, "score": scores[label], "scores": scores})
        if model.multi_label:
            results[-1]["labels"] = [name for name, score in scores.items() if score > THRESHOLD]
    if capsules:
        if out.capsules is None:
            raise TorchcapsError(f"a {model.name} has no capsules to give")
        for result, vectors in zip(results, out.capsules.tolist(), strict=True):
            result["capsules"] = dict(zip(model.class_names, vectors, strict=True))
    return results
