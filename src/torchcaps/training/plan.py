"""From a recipe and data to a model and the record of what will be done."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torchcaps.checkpoint import Run
from torchcaps.data import Data, Split
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list, notice, warn
from torchcaps.models import Classifier, create_model
from torchcaps.models.registry import option_names
from torchcaps.ops.backends import Backend
from torchcaps.settings import parse
from torchcaps.training import seeds
from torchcaps.training.batches import epoch_rows
from torchcaps.training.finetuning import InitialWeights
from torchcaps.training.recipe import Recipe

_MAX_DARK_MEAN = 0.2  # MNIST's mean pixel is 0.13.
_SAMPLE = 256


@dataclass(frozen=True)
class Plan:
    """A fresh model, the data with its validation split, and the recipe fitted to that data."""

    model: Classifier
    data: Data
    train: Split
    recipe: Recipe


def make_plan(
    name: str,
    data: Data,
    recipe: Recipe,
    *,
    seed: int,
    backend: Backend,
    initial: InitialWeights | None,
    previous: Run | None,
) -> Plan:
    """Makes every choice, or takes them all from the `previous` run that is being resumed."""
    if previous is not None:
        try:
            recipe = parse(Recipe, previous.training["recipe"])
        except TorchcapsError as error:
            raise TorchcapsError(
                f"the recipe of {previous.path} is damaged or needs a newer torchcaps: {error}"
            ) from error
    data = data.with_validation(recipe.validation, seed=seed, limit=recipe.validation_limit)
    assert data.train is not None
    if previous is None:
        recipe = recipe.fitted(len(epoch_rows(data.train.labels, recipe.balance)))
    options = previous.options if previous else _options(name, data, recipe, initial)
    seeds.seed_defaults(torch.device("cpu"), seed, "weights")
    model = create_model(name, backend=backend, **options)
    model.class_names = list(data.class_names)
    model.preprocess, model.multi_label = data.preprocessing, data.multi_label
    if initial is not None:
        initial.copy_into(model)
    return Plan(model, data, data.train, recipe)


def _options(
    name: str, data: Data, recipe: Recipe, initial: InitialWeights | None
) -> dict[str, Any]:
    options = (initial.options(data) if initial else {}) | recipe.options
    if "multi_label" in option_names(name):
        options["multi_label"] = data.multi_label
    # Weights that were learned elsewhere expect the pixels as they were there.
    if recipe.centre and initial is None and "input_mean" in option_names(name):
        assert data.train is not None
        options.setdefault("input_mean", _input_mean(data.train))
    return options | {"input_shape": data.preprocessing.shape, "num_classes": len(data.class_names)}


def _input_mean(train: Split) -> float:
    """The mean pixel of bright images, or 0 for dark ones.

    Where all pixels are well above zero, Adam moves all of a filter's weights the same way. With no
    batch norm after it, a few such steps leave the filter negative on every image, for good.
    """
    rows = torch.linspace(0, len(train) - 1, min(len(train), _SAMPLE)).long()
    mean = torch.cat([train.images(few).mean((1, 2, 3)) for few in rows.split(16)]).mean().item()
    return round(mean, 2) if mean > _MAX_DARK_MEAN else 0.0


def check_trainable(data: Data) -> None:
    if data.train is None or len(data.train) == 0:
        raise TorchcapsError(f"{data.source} has no training images")
    if len(data.class_names) < 2 and not data.multi_label:
        raise TorchcapsError(
            f"{data.source} has only the class {format_list(data.class_names)}: "
            "training needs two or more"
        )


def announce(plan: Plan, machine: Mapping[str, Any]) -> None:
    """Tells the user what was chosen."""
    model, data, recipe = plan.model, plan.data, plan.recipe
    notice(
        "Data: %s training and %s validation images of %s in %d classes%s.",
        f"{len(plan.train):,}",
        f"{len(data.validation or ()):,}",
        "×".join(map(str, data.preprocessing.shape)),
        len(data.class_names),
        ", several labels for an image" * data.multi_label,
    )
    if (count := len(epoch_rows(plan.train.labels, recipe.balance))) > len(plan.train):
        notice("Rare classes are repeated, which makes an epoch %s images.", f"{count:,}")
    if data.validation is None and recipe.validation:
        warn("no image can be spared for validation, so the last epoch's weights are kept")
    parameters = sum(parameter.numel() for parameter in model.parameters())
    notice("Model: %s with %s parameters.", model.name, f"{parameters:,}")
    if adaptations := model.config.adaptations():
        notice("Adapted to this data: %s.", "; ".join(adaptations))
    length, unit = (recipe.minutes, "minute") if recipe.minutes else (recipe.epochs, "epoch")
    notice(
        "Training: %g %s in batches of %d at a rate of %.3g, in %s on %s%s.",
        length,
        unit + "s" * (length != 1),
        recipe.batch_size,
        recipe.learning_rate,
        machine["precision"],
        machine["device"],
        f", in {machine['world_size']} processes" * (machine["world_size"] > 1),
    )


def as_json(value: Any) -> Any:
    """The value as it comes back from a record: tuples as lists, NumPy's numbers as Python's."""
    return json.loads(json.dumps(value, default=lambda x: getattr(x, "tolist", x.__repr__)()))
