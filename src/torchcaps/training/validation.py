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

_FEWEST_TO_JUDGE = 8
_PROBE_IMAGES = 32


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
    scores, at_chance = torch.empty(0), False
    if data.validation is not None:
        scores, loss = _scores(learner, data.validation)
        if not scores.isfinite().all() or not loss.isfinite():
            return ValidationResult({}, finite=False)
        measured = data.task.metrics(scores, data.validation.labels, data.class_names)
        figures = {"validation_loss": loss.item()} | {
            f"validation_{name}": value
            for name, value in measured.items()
            if not isinstance(value, dict | list)
        }
        if "balanced_accuracy" in measured:
            at_chance = health.is_chance(measured["balanced_accuracy"], data.validation.labels)
    if len(scores) < _FEWEST_TO_JUDGE:
        spaced = slice(None, None, max(1, len(data.train) // _PROBE_IMAGES))
        scores, at_chance = _scores(learner, data.train.subset(spaced))[0], False
    return ValidationResult(
        figures, bool(scores.isfinite().all()), health.collapse(scores), at_chance
    )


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


def kept_epoch(metrics: Sequence[Mapping[str, Any]], keep: str) -> int | None:
    """The epoch whose weights are kept: never a collapsed one over a sound one.

    Every class has the same say, so a model gains nothing by ignoring a rare one. The latest epoch
    within one standard error of the best wins: one lucky validation image must not undo an epoch.
    """
    lines = [line for line in metrics if not line["collapsed"]] or metrics
    if lines and keep == "best":
        best = max(map(_selection_figure, lines))
        error = math.sqrt(max(best * (1 - best), 0) / lines[0].get("validation_count", math.inf))
        lines = [line for line in lines if _selection_figure(line) >= best - error]
    return lines[-1]["epoch"] if lines else None


def epochs_without_progress(metrics: Sequence[Mapping[str, Any]]) -> int:
    """The epochs since the first that reached the best validation figure."""
    return len(metrics) - max(metrics, key=_selection_figure)["epoch"]


def _task(line: Mapping[str, Any]) -> Task:
    return task_for(f"validation_{MultiLabel.selection_metric}" in line)


def _selection_figure(line: Mapping[str, Any]) -> float:
    return line.get(f"validation_{_task(line).selection_metric}") or 0.0


def headline(line: Mapping[str, Any]) -> str:
    """An epoch's most telling figure, in words."""
    task = _task(line)
    if (figure := line.get(f"validation_{task.headline_metric}")) is not None:
        return f"validation {task.headline_title} {figure:.2%}"
    return f"training accuracy {line['train_accuracy']:.2%}"
