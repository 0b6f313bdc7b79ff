"""Finding out whether a model's features can be computed once, and then reused."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from torchcaps.devices import fork_rng
from torchcaps.inference.precision import computing_in
from torchcaps.messages import notice
from torchcaps.models import Classifier
from torchcaps.models.base import evaluating, probe_images
from torchcaps.training import seeds

_NOT_THE_HALVES = "forward is not forward_head after forward_features"


def has_frozen_features(model: Classifier) -> bool:
    """Whether `forward_head` on stored features would train exactly as `forward` does.

    It is tried, since frozen weights do not stop dropout or batch norm.
    """
    if model.reconstructs:  # Its loss needs the images.
        return False
    images = probe_images(model)
    idle = [layer for layer in model.modules() if model.training and not layer.training]
    with fork_rng(images.device), evaluating(model), computing_in("float32", images.device):
        try:
            with torch.enable_grad():
                alone = model.forward_features(first := images[:1].clone())
            if alone is first or not isinstance(alone, Tensor) or alone.requires_grad:
                return False
            agrees = alike(model.forward_head(alone).scores, model(images[:1].clone()).scores)
            model.train()  # `evaluating` puts the modes back.
            for layer in idle:  # Such as the batch norms of a frozen part.
                layer.training = False
            with restoring_buffers(model):
                obstacle = _obstacle(model, images, alone) if agrees else _NOT_THE_HALVES
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            # A user's methods of these names may have another purpose.
            obstacle = f"forward_features or forward_head fails on its own: {error}"
    if obstacle:
        notice("The features are not cached, because %s.", obstacle)
    return not obstacle


def _obstacle(model: Classifier, images: Tensor, alone: Tensor) -> str | None:
    def seed() -> None:
        seeds.seed_defaults(images.device, 0, "probe")

    seed()
    other_generators = _other_generators()
    expected, after_forward = model(images.clone()), _draws(images.device)
    if _other_generators() != other_generators:
        return "forward draws random numbers from NumPy or Python"
    if expected.reconstruction is not None:
        return "the loss compares a reconstruction with the images"
    seed()
    next_draws = _draws(images.device)
    seed()
    with _without_trainable_weights(model):
        features = model.forward_features(images.clone())
    if _draws(images.device) != next_draws:
        return "forward_features draws random numbers in training, as dropout does"
    if len(features) != len(images) or not alike(features[:1], alone):
        return "forward_features has batch norm in training mode, or weights that are not frozen"
    seed()
    scores = model.forward_head(features).scores
    if not alike(scores, expected.scores) or _draws(images.device) != after_forward:
        return _NOT_THE_HALVES
    return None


def _other_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _draws(device: torch.device) -> list[float]:
    return [torch.rand((), device=each).item() for each in ("cpu", device)]


def alike(found: Tensor, expected: Tensor, rounding: float = 1e-4) -> bool:
    """Equal but for rounding, which differs with the size of the batch."""
    if found.shape != expected.shape or not found.is_floating_point():
        return False
    return bool((found - expected).norm() <= rounding * expected.norm())


@contextmanager
def _without_trainable_weights(model: Classifier) -> Iterator[None]:
    """They are NaN meanwhile, which shows even where they are read under `torch.no_grad`."""
    held = [(weight, weight.data) for weight in model.parameters() if weight.requires_grad]
    try:
        for weight, values in held:
            weight.data = torch.full_like(values, torch.nan)
        yield
    finally:
        for weight, values in held:
            weight.data = values


@contextmanager
def restoring_buffers(model: Classifier) -> Iterator[None]:
    """For a trial pass in training mode, which would move batch norm's statistics."""
    held = {name: buffer.clone() for name, buffer in model.named_buffers()}
    try:
        yield
    finally:
        for name, values in held.items():
            if not torch.equal(buffer := model.get_buffer(name), values):
                buffer.copy_(values)
