"""`predict`: labels and scores for pictures, signals or volumes."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchcaps.checkpoint import provenance
from torchcaps.checkpoint.record import read_record
from torchcaps.data import Preprocessing
from torchcaps.data.inputs import Inputs, Item
from torchcaps.data_options import ReadingOptions
from torchcaps.devices import host_by_default
from torchcaps.errors import TorchcapsError
from torchcaps.files import PathLike
from torchcaps.inference.familiarity import familiarity
from torchcaps.inference.scoring import (
    capped_batch_size,
    finite,
    forward_batches,
    opened,
)
from torchcaps.messages import NOUNS, format_list, warn
from torchcaps.models import Classifier, Output
from torchcaps.progress import ProgressBar
from torchcaps.settings import Count, checked

Explain = Callable[[Classifier, Tensor, Sequence[str]], Sequence[Path]]


@host_by_default()
def predict(
    run: PathLike | Classifier,
    images: Any,
    *,
    invert: bool = False,
    capsules: bool = False,
    fit: str | None = None,
    batch_size: int = 128,
    device: str | torch.device = "auto",
    progress: bool = True,
    **reading: Any,
) -> list[dict[str, Any]]:
    """Labels pictures, signals or volumes, after the run's own preprocessing.

    A warning names pictures that are unlike the training images: dark on light when those were
    light on dark, or the reverse; or with small or off-centre ink when those were centred.

    Args:
        run: A run folder, or a model.
        images: A file, a folder, a PIL image, or an array of one input or of many; or a list of
            these.
        invert: Whether light and dark change places first.
        capsules: Whether to add each class's capsule vector.
        fit: In place of the run's: "stretch", "crop", "pad", or "content" to find and centre ink.
        batch_size: The most inputs in one pass.
        device: Where a run folder's model is put.
        progress: Whether to show progress on standard error.
        **reading: Any of the `torchcaps.data.ReadingOptions`. By default the run's, but for
            `skip_damaged`.

    Returns:
        For each input, plain JSON values: `path` (None for one in memory), its `row` if that file
        holds several, the best `label`, its `score`, all `scores` by class name, `familiarity`, and
        `familiar`: whether that reaches the run's threshold, or None if it has none. A multi-label
        model adds `labels`, the classes that score above 0.5; `capsules=True` adds `capsules`.

    Examples:
        >>> from PIL import Image
        >>> from torchcaps import create_model
        >>> [result] = predict(create_model("cnn"), Image.new("RGB", (64, 48)))
        >>> result["score"] == result["scores"][result["label"]]
        True
    """
    return list(
        predictions(
            run,
            images,
            invert=invert,
            capsules=capsules,
            fit=fit,
            reading=ReadingOptions.of(reading),
            batch_size=batch_size,
            device=device,
            progress=progress,
        )
    )


def predictions(
    run: PathLike | Classifier,
    images: Any,
    *,
    invert: bool,
    capsules: bool,
    fit: str | None,
    reading: ReadingOptions,
    batch_size: int,
    device: str | torch.device,
    progress: bool,
    explain: Explain | None = None,
) -> Generator[dict[str, Any], None, None]:
    """`predict`'s results as they come, in the memory of one batch. Warnings come at the end.

    `explain` writes a file for each of a batch of named inputs, which results give as `evidence`.
    """
    checked("batch_size", Count, batch_size)
    model, preprocess, _ = opened(run, device)
    batch_size = capped_batch_size(model, batch_size)
    if fit is not None:
        preprocess = replace(preprocess, fit=fit)
    record = None if isinstance(run, Classifier) else read_record(run)
    unlike = _Unlike(preprocess, centred=provenance.learned_centred(record, preprocess))
    options = provenance.reading_options(record) | {"skip_damaged": None} | reading.given()
    inputs = Inputs(images, preprocess, invert=invert, class_names=model.class_names, **options)
    unit = f"{NOUNS[preprocess.dims]}s"
    with ProgressBar("Predicting", inputs.total, shown=progress, unit=unit) as bar:
        for out, batch, items in forward_batches(model, inputs.batches(batch_size)):
            unlike.look_at(items)
            written = explain(model, batch, [item.name for item in items]) if explain else None
            for index, answer in enumerate(_answers(model, out, capsules)):
                path, row = items[index].path, items[index].row
                evidence = {"evidence": str(written[index])} if written else {}
                yield {"path": path and str(path), **answer, "row": row, **evidence}
            bar.advance(len(items))
    unlike.warn(invert)


def _answers(model: Classifier, out: Output, capsules: bool) -> Iterator[dict[str, Any]]:
    if capsules and out.capsules is None:
        raise TorchcapsError(f"a {model.name} has no capsules to give")
    names, threshold = model.class_names, model.familiarity_threshold
    vectors = out.capsules.cpu() if capsules and out.capsules is not None else None
    rows = zip(finite(out.scores), finite(familiarity(out)).tolist(), strict=True)
    for index, (row, value) in enumerate(rows):
        scores = dict(zip(names, row.tolist(), strict=True))
        label = max(scores, key=scores.__getitem__)
        answer: dict[str, Any] = {"label": label, "score": scores[label], "scores": scores}
        if model.multi_label:
            [answer["labels"]] = model.task.names(model.task.answer(row[None]), names)
        if vectors is not None:
            answer["capsules"] = dict(zip(names, vectors[index].tolist(), strict=True))
        familiar = None if threshold is None else value >= threshold
        yield answer | {"familiar": familiar, "familiarity": value}


class _Unlike:
    """Gathers the pictures that differ from the training images in a way that a flag mends."""

    def __init__(self, preprocess: Preprocessing, *, centred: bool) -> None:
        self._preprocess, self._centred = preprocess, centred
        self._inverted: list[str] = []
        self._off_centre: list[str] = []

    def look_at(self, items: Sequence[Item]) -> None:
        for image, name, *_ in items:
            if self._preprocess.looks_inverted(image):
                self._inverted.append(name)
            if self._centred and self._preprocess.looks_off_centre(image):
                self._off_centre.append(name)

    def warn(self, invert: bool) -> None:
        content = '--fit content (fit="content")'
        if self._inverted:
            is_dark = self._preprocess.background == "dark"
            learned, seen = ("light", "dark") if is_dark else ("dark", "light")
            advice = "without --invert" if invert else "with --invert (invert=True)"
            if self._centred:
                advice += f", or {content}, which also finds and centres the ink"
            warn(
                f"the model learned {learned} on {seen}, but got {seen} on {learned} in "
                f"{format_list(self._inverted)}: try {advice}"
            )
        inverted = set(self._inverted)
        if off_centre := [name for name in self._off_centre if name not in inverted]:
            warn(
                "the model learned large, centred marks, but the ink is small, faint or off-centre "
                f"in {format_list(off_centre)}: try {content}"
            )
