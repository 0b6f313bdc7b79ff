"""What `train` tells the user before its first step."""

from collections.abc import Mapping
from typing import Any

import torch

from torchcaps.messages import NOUNS, format_list, notice, warn
from torchcaps.models.adaptation import format_size
from torchcaps.training.batches import epoch_rows
from torchcaps.training.plan import Plan

_MAX_CLASSES_SHOWN = 30


def announce(plan: Plan, machine: Mapping[str, Any]) -> None:
    """Says what was understood of the data, and what was chosen for it."""
    _announce_data(plan)
    model, recipe = plan.model, plan.recipe
    parameters = sum(parameter.numel() for parameter in model.parameters())
    notice("Model: %s with %s parameters.", model.name, f"{parameters:,}")
    if adaptations := model.config.adaptations():
        notice("Adapted to this data: %s.", "; ".join(adaptations))
    length, unit = (recipe.minutes, "minute") if recipe.minutes else (recipe.epochs, "epoch")
    notice(
        "Training: %g %s in batches of %d at a rate of %.3g, in %s on %s%s.",
        length,
        unit if length == 1 else f"{unit}s",
        recipe.batch_size,
        recipe.learning_rate,
        machine["precision"],
        machine["device"],
        f", in {machine['world_size']} processes" if machine["world_size"] > 1 else "",
    )


def _announce_data(plan: Plan) -> None:
    data, recipe, kind = plan.data, plan.recipe, f"{NOUNS[plan.model.config.dims]}s"
    for line in data.summary:
        notice("%s", line)
    notice(
        "Data: %s training and %s validation %s of %s in %d classes%s.",
        f"{len(plan.train):,}",
        f"{len(data.validation or ()):,}",
        kind,
        format_size(data.preprocessing.shape),
        len(data.class_names),
        ", with several labels each" if data.multi_label else "",
    )
    labels = torch.cat(
        [split.labels for split in (data.train, data.validation) if split is not None]
    )
    counts = data.task.class_counts(labels, len(data.class_names)).tolist()
    classes = [f"{name} ({n:,})" for name, n in zip(data.class_names, counts, strict=True)]
    hidden = len(classes) - _MAX_CLASSES_SHOWN
    more = f" and {hidden:,} more" if hidden > 0 else ""
    notice("Classes: %s%s.", ", ".join(classes[:_MAX_CLASSES_SHOWN]), more)
    if single := [name for name, n in zip(data.class_names, counts, strict=True) if n == 1]:
        warn(
            f"a class of one sample can hardly be learned, and never checked: {format_list(single)}"
        )
    if data.validation is not None:
        held = data.task.class_counts(data.validation.labels, len(counts)).tolist()
        if absent := [name for name, n in zip(data.class_names, held, strict=True) if not n]:
            notice(
                "Validation says nothing of %s: it has no such %s.", format_list(absent, 30), kind
            )
    if (count := len(epoch_rows(plan.train.labels, recipe.balance))) > len(plan.train):
        notice("Rare classes are repeated, which makes an epoch %s %s.", f"{count:,}", kind)
    if data.validation is None and recipe.validation:
        warn(f"no {kind} can be spared for validation, so the last epoch's weights are kept")
