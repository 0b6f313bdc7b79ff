"""Muon (Jordan and others, 2024) for convolution kernels.

`torch.optim.Muon` takes only matrices, and iterates in bfloat16, which many processors must
emulate. The tests compare this one with it.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from torchcaps.nn import ConvAttentionCapsules
from torchcaps.nn.convolution import Convolution

_POLYNOMIAL = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5
_ADAM_UPDATE_SIZE = 0.2  # As a root mean square; matching it lets both optimisers share one rate.


def kernels(model: nn.Module) -> list[tuple[nn.Parameter, int]]:
    """Each convolution kernel, with the number of its leading axes that count separate kernels."""
    found = []
    for layer in model.modules():
        if isinstance(layer, Convolution):
            found.append((layer.weight, 0))
        elif isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            if layer.groups == 1 and isinstance(layer.weight, nn.Parameter):  # Not a computed one.
                found.append((layer.weight, 0))
        elif isinstance(layer, ConvAttentionCapsules):
            found.append((layer.transform_weight, 2))
    return [(kernel, axes) for kernel, axes in dict(found).items() if kernel.requires_grad]


def orthogonalised(matrices: Tensor) -> Tensor:
    """Matrices [N, rows, columns] with their singular values brought near 1.

        X ← (a + b · XXᵀ + c · (XXᵀ)²) · X        five times, from X / |X|

    Kernels are far wider than tall, so the steps are taken on the small XXᵀ and applied once.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    a, b, c = _POLYNOMIAL
    gram = matrices @ matrices.mT
    squared_norm = gram.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-30)[:, None, None]
    gram /= squared_norm
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    product = identity * squared_norm.rsqrt()
    for left in reversed(range(_ITERATIONS)):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c).add_(identity, alpha=a)
        product = factor @ product
        if left:
            gram = factor @ gram @ factor
    return product @ matrices


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised for each kernel, with decoupled weight decay."""

    def __init__(
        self,
        kernels: Iterable[tuple[nn.Parameter, int]],
        rate: float,
        momentum: float,
        weight_decay: float,
    ) -> None:
        groups = [{"params": [kernel], "stacked": axes} for kernel, axes in kernels]
        super().__init__(groups, {"lr": rate, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            (kernel,), axes, rate = group["params"], group["stacked"], group["lr"]
            if kernel.grad is None:
                continue
            state = self.state[kernel]
            if not state:
                state["momentum"] = torch.zeros_like(kernel)
            state["momentum"].lerp_(kernel.grad, 1 - group["momentum"])
            ahead = kernel.grad.lerp(state["momentum"], group["momentum"])
            matrices = ahead.reshape(math.prod(kernel.shape[:axes]), kernel.shape[axes], -1)
            size = _ADAM_UPDATE_SIZE * math.sqrt(max(matrices.shape[1:]))
            kernel.mul_(1 - rate * group["weight_decay"])
            kernel.sub_(orthogonalised(matrices).reshape(kernel.shape), alpha=rate * size)
