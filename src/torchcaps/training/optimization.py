"""The optimiser, its learning rate and the average of the weights."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from torchcaps.errors import TorchcapsError
from torchcaps.settings import Amount, checked
from torchcaps.training import muon
from torchcaps.training.recipe import Recipe


def make_optimizers(
    model: nn.Module,
    recipe: Recipe,
    layer_rates: Mapping[str, float] | None = None,
    *,
    scaled: bool = False,
) -> list[torch.optim.Optimizer]:
    """The recipe's optimiser; beside Muon, also AdamW for all that is no convolution kernel.

    Each group's "share" of the recipe's rate comes from `layer_rates`. With `scaled`, a
    `GradScaler` takes the steps.
    """
    named = [(name, tensor) for name, tensor in model.named_parameters() if tensor.requires_grad]
    kernels = muon.kernels(model) if recipe.optimizer == "muon" else []
    rates = _of_each_parameter(model, layer_rates or {})
    kernels = [(kernel, axes) for kernel, axes in kernels if rates.get(kernel, 1) == 1]
    taken = {kernel for kernel, _ in kernels}
    others = [(name, tensor) for name, tensor in named if tensor not in taken]
    fused = all(_can_fuse(p.device, scaled) and p.is_floating_point() for _, p in others)
    adaptive = _adaptive(others, recipe, rates, fused)
    if not kernels:
        return [adaptive]
    return [adaptive, muon.Muon(kernels, recipe.learning_rate, recipe.beta1, recipe.weight_decay)]


def _can_fuse(device: torch.device, scaled: bool) -> bool:
    if device.type == "mps":  # Its fused Adam used to ignore the scale, and step on an overflow.
        return not scaled or torch.__version__ >= "2.13"
    return device.type in ("cpu", "cuda", "xpu")


def _of_each_parameter(model: nn.Module, shares: Mapping[str, float]) -> dict[nn.Parameter, float]:
    """A layer's share holds for all inside it, unless a longer name has its own."""
    rates: dict[nn.Parameter, float] = {}
    for layer in sorted(shares, key=len):
        named = model.named_parameters(remove_duplicate=False)
        # Pruning keeps a parameter `weight` as `weight_orig`.
        inside = [
            p for name, p in named if f"{name.removesuffix('_orig')}.".startswith(f"{layer}.")
        ]
        if not inside:
            raise TorchcapsError(f"layer_rates: the model has no parameters under {layer!r}")
        rates |= dict.fromkeys(inside, checked(f"layer_rates: {layer}", Amount, shares[layer]))
    return rates


def _adaptive(
    named: Sequence[tuple[str, nn.Parameter]],
    recipe: Recipe,
    rates: Mapping[nn.Parameter, float],
    fused: bool,
) -> torch.optim.Optimizer:
    """Weight decay spares biases and the scales of batch norm."""
    members: dict[tuple[float, float], list[nn.Parameter]] = {(recipe.weight_decay, 1.0): []}
    for name, tensor in named:
        decay = 0.0 if tensor.dim() < 2 or name.endswith("bias") else recipe.weight_decay
        members.setdefault((decay, rates.get(tensor, 1.0)), []).append(tensor)
    groups = [
        {"params": tensors, "weight_decay": decay, "share": share}
        for (decay, share), tensors in members.items()
    ]
    rate = recipe.learning_rate
    if recipe.optimizer == "rmsprop":
        return torch.optim.RMSprop(groups, rate, alpha=recipe.beta2, eps=recipe.epsilon)
    kind = torch.optim.Adam if recipe.optimizer == "adam" else torch.optim.AdamW
    return kind(groups, rate, betas=(recipe.beta1, recipe.beta2), eps=recipe.epsilon, fused=fused)


def learning_rate(recipe: Recipe, step: int, steps_per_epoch: int, spent: float = 0.0) -> float:
    """The rate of a step, counted from 0. A timed run has `spent` that share of its minutes."""
    if recipe.epochs is None:
        risen = spent / recipe.warmup if recipe.warmup else 1
        left = max(1 - spent, 0) / (1 - recipe.warmup)
    else:
        total = recipe.epochs * steps_per_epoch
        rising = int(recipe.warmup * total)
        risen, left = (step + 1) / (rising + 1), (total - step) / (total - rising)
    if risen < 1:
        factor = risen
    elif recipe.schedule == "one-cycle":
        factor = left
    elif recipe.schedule == "cosine":
        factor = (1 - math.cos(math.pi * left)) / 2
    elif recipe.schedule == "exponential":
        factor = recipe.decay_rate ** (step / recipe.decay_steps)
    elif recipe.schedule == "inverse-time":
        factor = 1 / (1 + step / recipe.decay_steps)
    else:
        factor = 1.0
    if recipe.halve_after_epoch and step >= recipe.halve_after_epoch * steps_per_epoch:
        factor /= 2
    return max(recipe.learning_rate * factor, recipe.min_learning_rate)


def update_average(
    average: Mapping[str, Tensor], current: Mapping[str, Tensor], decay: float, step: int
) -> None:
    """average ← d · average + (1 − d) · current, with d = min(decay, (1 + step) / (10 + step)).

    The smaller d of the first steps lets a short run forget its random start.
    """
    share = 1 - min(decay, (1 + step) / (10 + step))
    for name, tensor in average.items():
        if tensor.is_floating_point():
            tensor.lerp_(current[name], share)
        else:
            tensor.copy_(current[name])
