"""Validating an epoch, and choosing among epochs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchcaps.data import Data, Split
from torchcaps.devices import to_device
from torchcaps.inference.scoring import capped_batch_size, forward_batches
from torchcaps.models import capsule_loss
from torchcaps.tasks import MultiLabel, Task, task_for
from torchcaps.training import health
from torchcaps.training.learner import Learner

_Line = Mapping[str, Any]

_FEWEST_TO_JUDGE = 8
_PROBE_IMAGES, _PROBE_POOL = 32, 4096


class ValidationResult(NamedTuple):
    figures: dict[str, Any]  # For the epoch's line of metrics.
    finite: bool = True
    collapse: str | None = None
    at_chance: bool = False


def validate(learner: Learner, data: Data) -> ValidationResult:
    """Scores the validation split. If it is tiny or absent, training images show any collapse."""
    assert data.train is not None
    learner.processes.copy_buffers(learner.result)
    figures: dict[str, Any] = {}
    labels, at_chance = torch.empty(0), False
    if data.validation is not None:
        (scores, loss), labels = _scores(learner, data.validation), data.validation.labels
        if not scores.isfinite().all() or not loss.isfinite():
            return ValidationResult({}, finite=False)
        measured = data.task.metrics(scores, labels, data.class_names)
        figures = {"validation_loss": loss.item()} | {
            f"validation_{name}": value
            for name, value in measured.items()
            if not isinstance(value, dict | list)
        }
        if "balanced_accuracy" in measured:
            at_chance = health.is_chance(measured["balanced_accuracy"], labels)
    if len(labels) < _FEWEST_TO_JUDGE or (labels == labels[0]).all():
        probe = _probe(data.train)
        scores, labels, at_chance = _scores(learner, probe)[0], probe.labels, False
    collapse = health.collapse(scores, None if data.multi_label else labels)
    return ValidationResult(figures, bool(scores.isfinite().all()), collapse, at_chance)


def _probe(split: Split) -> Split:
    """A few cases with varied labels: a sound network gives those of one class the same scores."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randperm(len(split), generator=generator)[:_PROBE_POOL]
    _, kinds, sizes = split.labels[rows].unique(dim=0, return_inverse=True, return_counts=True)
    count = min(len(rows), _PROBE_IMAGES)
    return split.subset(rows[torch.multinomial(1 / sizes[kinds], count, generator=generator)])


def _scores(learner: Learner, split: Split) -> tuple[Tensor, Tensor]:
    """All scores and the mean loss without reconstruction; each process scores its share."""
    processes, model = learner.processes, learner.result
    device, mine = processes.device, processes.share(len(split))
    scores = torch.zeros(len(split), model.config.num_classes, device=device)
    loss, start = torch.zeros((), device=device), mine.start
    batches = split.subset(mine).batches(capped_batch_size(model, learner.recipe.batch_size))
    passes = forward_batches(model, batches, learner.precision, from_features=learner.from_features)
    for out, images, labels in passes:
        labels = to_device(labels, device)
        loss += capsule_loss(out, images, labels, **vars(learner.recipe.loss)) * len(images)
        scores[start : start + len(images)] = out.scores
        start += len(images)
    return processes.all_reduce(scores).cpu(), processes.all_reduce(loss).cpu() / len(split)


def effective_count(split: Split | None) -> float | None:
    """The size of a balanced split whose balanced accuracy would be as sure as this one's."""
    if split is None or isinstance(split.task, MultiLabel):
        return None
    sizes = split.labels.unique(return_counts=True)[1]
    return len(sizes) ** 2 / sizes.reciprocal().sum().item()


def kept_epoch(
    metrics: Sequence[_Line], keep: str, count: float | None = None, *, corrected: bool = True
) -> int | None:
    """The epoch whose weights are kept: never a collapsed one over a sound one.

    Every class has the same say, so a model gains nothing by ignoring a rare one. The latest epoch
    within one standard error of the best wins: a lucky validation image must not undo an epoch.

    Args:
        metrics: A line for each epoch.
        keep: "best" or "last".
        count: The `effective_count` of the validation split, by default its size.
        corrected: Whether to allow for a small split. The error is then Agresti and Coull's, which
            is not zero at 100%, and an epoch with a lower loss may be three errors behind.
    """
    lines = [line for line in metrics if not line["collapsed"]] or metrics
    if lines and keep == "best":
        best = max(reversed(lines), key=_selection_figure)
        figure = share = _selection_figure(best)
        size = best.get("validation_count", math.inf)
        if corrected:  # As if two more cases were right, and two more wrong.
            size = (count or size) + 4
            share += (2 - 4 * share) / size
        error = math.sqrt(max(share * (1 - share), 0) / size)

        def is_close(line: _Line) -> bool:
            errors = 3 if corrected and _loss(line) < _loss(best) else 1
            return _selection_figure(line) >= figure - errors * error

        lines = list(filter(is_close, lines))
    return lines[-1]["epoch"] if lines else None


def epochs_without_progress(metrics: Sequence[_Line], *, corrected: bool = True) -> int:
    """The epochs since the first that reached the best validation figure.

    On a small split that figure stands still for long. If `corrected`, the lowest loss therefore
    counts as progress too, and so does the highest rate, which ends the warm-up.
    """
    marks = [max(metrics, key=_selection_figure)]
    if corrected:
        marks += min(metrics, key=_loss), max(metrics, key=lambda line: line["learning_rate"])
    return len(metrics) - max(line["epoch"] for line in marks)


def _loss(line: _Line) -> float:
    return line.get("validation_loss", math.inf)


def _task(line: _Line) -> Task:
    return task_for(f"validation_{MultiLabel.selection_metric}" in line)


def _selection_figure(line: _Line) -> float:
    return line.get(f"validation_{_task(line).selection_metric}") or 0.0


def headline(line: _Line) -> str:
    """An epoch's most telling figure, in words."""
    task = _task(line)
    if (figure := line.get(f"validation_{task.headline_metric}")) is not None:
        return f"validation {task.headline_title} {figure:.2%}"
    return f"training accuracy {line['train_accuracy']:.2%}"
