"""What a row's results depend on beyond its settings: its code, its defaults and its backbone."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcaps.checkpoint import layout, load
from torchcaps.checkpoint.record import read_record
from torchcaps.comparison.design import Trial
from torchcaps.comparison.held_out import SCORES
from torchcaps.devices import fork_rng
from torchcaps.errors import TorchcapsError
from torchcaps.inference.scoring import score
from torchcaps.models import Classifier, capsule_loss
from torchcaps.models.backbone import Backbone
from torchcaps.models.base import probe_images
from torchcaps.models.config import FORMER
from torchcaps.models.registry import model_entry
from torchcaps.nn import RoutingAlgorithm
from torchcaps.settings import as_json, flattened
from torchcaps.training.finetuning import weights_fingerprint
from torchcaps.training.frozen import alike, restoring_buffers
from torchcaps.training.plan import Plan

_ROUNDING = {"weights": 1e-5, "passes": 1e-3}  # What another processor may change, relatively.
_PROBED_CASES = 8


def identify(make_plan: Callable[[], Plan]) -> dict[str, Any]:
    """Plain JSON values, which `change` compares."""
    plan = make_plan()
    found = _settings(asdict(plan.recipe), vars(plan.model.config))
    backbones = (each for each in plan.model.modules() if isinstance(each, Backbone))
    found["backbone"] = [weights_fingerprint(each.state_dict()) for each in backbones]
    routings = [each for each in plan.model.modules() if isinstance(each, RoutingAlgorithm)]
    are_ours = (type(each).__module__.startswith("torchcaps.") for each in routings)
    if model_entry(plan.model.name).built_in and all(are_ours):
        return found
    # A user's code may change under its name. What differs between two builds shows nothing.
    one, other = _behaviour(plan.model), _behaviour(make_plan().model)
    steady = {key: one[key] for key in one if _is_same(key, one[key], other.get(key, one[key]))}
    return found | steady


def change(then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """The first thing that both know, and in which they differ."""
    return next(
        (key for key in then if not _is_same(key, then[key], now.get(key, then[key]))), None
    )


def earlier_defaults(run: Path, model: str, now: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with which a row's further runs are like its first, if defaults have changed."""
    options = [f"options.{name}" for name in (*model_entry(model).options, FORMER)]
    return {
        key.removeprefix("recipe."): value
        for key, value in _differences(run, now).items()
        if key.startswith("recipe.") or key in options
    }


def reads_pixels_otherwise(run: Path, now: Mapping[str, Any]) -> bool:
    """Whether a backbone got another normalisation in that run than it would get now."""
    normalisation = "options.backbone_description.image_"
    return any(key.startswith(normalisation) for key in _differences(run, now))


def change_since(run: Path, now: Mapping[str, Any], fresh: Classifier, trial: Trial) -> str | None:
    """For a row that was not identified: what its first run shows the user to have changed."""
    if not (run / layout.WEIGHTS).exists():
        return None
    entry, editable = model_entry(fresh.name), ["options.backbone_description.config."]
    if not entry.built_in:
        editable += [f"options.{name}" for name in entry.options]
        editable += [f"recipe.{key.partition('.')[2]}" for key in flattened(entry.recipes)]
    if edited := [key for key in _differences(run, now) if key.startswith(tuple(editable))]:
        return edited[0]
    layout.read_tensors(run / layout.WEIGHTS)  # A damaged file is not a changed network.
    try:
        model = load(run, device="cpu")
    except TorchcapsError:
        return "layers"
    trained, is_close = model.state_dict(), partial(alike, rounding=_ROUNDING["passes"])
    for name, weight in fresh.named_parameters():
        if not weight.requires_grad and not is_close(trained.get(name, weight), weight):
            return "frozen weights"
    if (run / SCORES).exists():
        assert trial.data.test is not None
        found = score(model, trial.data.test.subset(slice(_PROBED_CASES)))
        if not is_close(found, layout.read_tensors(run / SCORES)[0]["scores"][:_PROBED_CASES]):
            return "scores"
    return None


def _settings(recipe: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    flat = flattened(as_json({"recipe": {**recipe, "options": {}}, "options": options}))
    return {key: value for key, value in flat.items() if not key.endswith("transformers_version")}


def _differences(run: Path, now: Mapping[str, Any]) -> dict[str, Any]:
    if not (run / layout.RECORD).exists():
        return {}
    record = read_record(run)
    then = _settings(record.training.get("recipe", {}), record.options)
    return {key: value for key, value in then.items() if now.get(key, value) != value}


def _behaviour(model: Classifier) -> dict[str, Any]:
    """Its layers, its first weights, and what it computes in evaluation and in training."""
    weights = model.state_dict()
    shapes = {name: tensor.shape for name, tensor in weights.items()}
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    layers = ascii((str(model), shapes, trained, model.layer_rates()))
    found: dict[str, Any] = {"layers": hashlib.sha256(layers.encode()).hexdigest()[:16]}
    found |= {f"weights.{name}": _sketch(tensor) for name, tensor in weights.items()}
    images = probe_images(model)
    # A network that fails here fails again in its training, which reports it.
    with (
        suppress(Exception),
        restoring_buffers(model),
        fork_rng(images.device),
        torch.enable_grad(),
    ):
        torch.default_generator.manual_seed(0)
        for weight in model.parameters():
            # Zeros would hide the layers before them. Frozen ones may be shared with other builds.
            if weight.requires_grad and not weight.any():
                torch.nn.init.uniform_(weight, -0.1, 0.1)
        found["passes.evaluation"] = _sketch(score(model, images))
        labels = torch.arange(len(images)) % model.config.num_classes
        capsule_loss(model.train()(images, labels), images, labels).backward()
        gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
        found["passes.training"] = _sketch(torch.cat(gradients))
    return found


def _sketch(tensor: Tensor) -> list[float]:
    """Its length and its product with a fixed pattern. Unlike a hash, they survive rounding."""
    values = tensor.detach().flatten().double().nan_to_num(0, 1, -1)
    return [
        values.norm().item(),
        (values @ torch.arange(len(values)).double().square().cos()).item(),
    ]


def _is_same(key: str, then: Any, now: Any) -> bool:
    if rounding := _ROUNDING.get(key.partition(".")[0]):
        return np.allclose(then, now, rtol=0, atol=rounding * then[0])
    return then == now
