"""From a request and its data to a model and the recipe that it trains by."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchcaps.checkpoint import Run, layout
from torchcaps.checkpoint.digests import Digests
from torchcaps.checkpoint.model import check_reloads
from torchcaps.checkpoint.provenance import data_record
from torchcaps.data import Data, Split
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list
from torchcaps.models import Classifier, create_model
from torchcaps.models.registry import model_entry
from torchcaps.ops.backends import Backend
from torchcaps.settings import flattened, parse, prefixed
from torchcaps.training import seeds
from torchcaps.training.batches import epoch_rows
from torchcaps.training.finetuning import with_new_validation
from torchcaps.training.recipe import Recipe
from torchcaps.training.request import Request

_MAX_DARK_MEAN = 0.2  # MNIST's mean pixel is 0.13.
_SAMPLE = 256
_MIN_SHIFT_LIMIT = 64


@dataclass(frozen=True)
class Plan:
    """A fresh model, the data with its validation split, and the recipe fitted to that data.

    `earlier` is what the weights that it starts from have seen.
    """

    model: Classifier
    data: Data
    train: Split
    recipe: Recipe
    earlier: Digests | None = None


def make_plan(
    request: Request, loaded: Data, backend: Backend, previous: Run | None = None
) -> Plan:
    """Makes every choice, or takes them all from the `previous` run that is being resumed."""
    name, seed, initial = request.recipe.model, request.seed, request.initial
    if previous is None:
        inherited = initial.options(loaded) if initial else None
        recipe = request.recipe.resolve(loaded.preprocessing.dims, inherited)
    else:
        with prefixed(f"the recipe of {previous.path} is damaged or needs a newer torchcaps"):
            recipe = parse(Recipe, previous.training["recipe"])
    if len(loaded.train or ()) < recipe.validation_from:
        recipe = replace(recipe, validation=0.0)
    if previous is None and "validation_limit" not in request.recipe.overrides:
        recipe = with_room_for_every_class(recipe, loaded)
    earlier, known = initial.seen(loaded) if initial else None, data_record(previous)
    if earlier and (known is None or known.avoids_seen):
        data = with_new_validation(loaded, earlier, recipe, seed)
    else:
        data = loaded.with_validation(recipe.validation, seed=seed, limit=recipe.validation_limit)
    assert data.train is not None
    if previous is None:
        recipe = recipe.fitted(len(epoch_rows(data.train.labels, recipe.balance)))
    # Weights that were learned elsewhere expect the pixels as they were there.
    centre = recipe.centre and initial is None
    options = previous.options if previous else _options(name, data, recipe, centre=centre)
    if previous is not None and initial is None and not (previous.path / layout.STATE).exists():
        # No checkpoint holds the pretrained weights yet, so they are fetched again.
        fetched = model_entry(name).config.replaces_download
        options = {key: value for key, value in options.items() if key not in fetched}
    seeds.seed_defaults(torch.device("cpu"), seed, "weights")
    model = create_model(name, backend=backend, **options)
    model.class_names = list(data.class_names)
    model.preprocess, model.multi_label = data.preprocessing, data.multi_label
    if not model_entry(name).built_in:
        check_reloads(model)  # Now, and not after hours of training.
    if initial is not None:
        initial.copy_into(model)
    plan = Plan(model, data, data.train, recipe, earlier)
    if previous is None:
        _check_settings(request.recipe.overrides, plan, loaded)
    return plan


def with_room_for_every_class(recipe: Recipe, data: Data) -> Recipe:
    """With groups, the limit becomes an aim: a few large ones would fill it with few classes."""
    train, limit = data.train, recipe.validation_limit
    if train is None or train.groups is None or limit is None or len(train) <= limit:
        return recipe
    share = min(recipe.validation, limit / len(train))
    return replace(recipe, validation=share, validation_limit=len(train))


def _options(name: str, data: Data, recipe: Recipe, *, centre: bool) -> dict[str, Any]:
    entry, options = model_entry(name), dict(recipe.options)
    if "multi_label" in entry.options:
        options["multi_label"] = data.multi_label
    if centre and entry.config.mean_option:
        assert data.train is not None
        options.setdefault(entry.config.mean_option, _input_mean(data.train))
    return options | {"input_shape": data.preprocessing.shape, "num_classes": len(data.class_names)}


def _input_mean(train: Split) -> float:
    """The mean pixel of bright images, or 0 for dark ones.

    Where all pixels are well above zero, Adam moves all of a filter's weights the same way. With no
    batch norm after it, a few such steps leave the filter negative on every image, for good.
    """
    rows = torch.linspace(0, len(train) - 1, min(len(train), _SAMPLE)).long()
    mean = torch.cat([train.images(few).flatten(1).mean(1) for few in rows.split(16)]).mean().item()
    return round(mean, 2) if mean > _MAX_DARK_MEAN else 0.0


def check_trainable(data: Data) -> None:
    if data.train is None or len(data.train) == 0:
        raise TorchcapsError(f"{data.source} has no training images")
    if len(data.class_names) < 2 and not data.multi_label:
        raise TorchcapsError(
            f"{data.source} has only the class {format_list(data.class_names)}: "
            "training needs two or more"
        )


def _check_settings(settings: Mapping[str, Any], plan: Plan, loaded: Data) -> None:
    """Refuses a setting that the user gave, and that this training would ignore."""
    recipe, model = plan.recipe, plan.model
    margin, schedule = model.loss == "margin", recipe.schedule
    no_margin = f"this {model.name} does not train by the margin loss"
    conditions = {
        "loss.m_plus": (margin, no_margin),
        "loss.m_minus": (margin, no_margin),
        "loss.absent_weight": (margin, no_margin),
        "loss.reconstruction_weight": (model.reconstructs, f"this {model.name} has no decoder"),
        "decay_rate": (schedule == "exponential", f"the schedule is {schedule}"),
        "decay_steps": (schedule in ("exponential", "inverse-time"), f"the schedule is {schedule}"),
        "beta1": (recipe.optimizer != "rmsprop", "RMSprop has no momentum"),
        "validation": (loaded.validation is None, "the data has its own validation split"),
        "validation_limit": (loaded.validation is None, "the data has its own validation split"),
    }
    for key, value in flattened(settings).items():
        applies, reason = conditions.get(key, (True, ""))
        if not applies and value is not None:
            raise TorchcapsError(f"{key} cannot apply: {reason}")
    if model.multi_label and model.excludes_classes:
        raise TorchcapsError(
            f"the scores of this {model.name} sum to 1, so it cannot give an image several "
            "labels: choose another routing"
        )
    if recipe.patience and plan.data.validation is None:
        raise TorchcapsError("patience cannot apply: there is no validation split")
    if model.config.dims == 1 and (recipe.augmentation.rotation or recipe.augmentation.shear):
        raise TorchcapsError("the recipe's rotation and shear cannot apply to signals")
    largest = max(_MIN_SHIFT_LIMIT, *model.config.input_shape[1:])
    if (shift := recipe.augmentation.shift) > largest:
        raise TorchcapsError(f"augmentation.shift: {shift} would move every image out of view")
