"""Dynamic routing on Triton, as operators that `torch.compile` can trace."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchcaps.ops import custom, gpu
from torchcaps.ops.backends import Backend
from torchcaps.ops.dynamic import reference

_LARGEST_CAPSULE = 4096  # The squash holds a whole output capsule in one tile.


def unsupported_reason(
    u: Tensor, weight: Tensor, bias: Tensor | None, requested: Backend
) -> str | None:
    """Why the kernels cannot take this call, or None."""
    if weight.shape[3] > _LARGEST_CAPSULE:
        return f"its output capsules hold at most {_LARGEST_CAPSULE} elements"
    return custom.unsupported_reason(u, weight, bias) or gpu.unsupported_reason(
        u, requested, _compare
    )


def route(
    u: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    iterations: int,
    leaky: bool,
    detach: bool,
    keep_couplings: bool,
) -> tuple[Tensor, Tensor]:
    """As the reference, for float32. The couplings are empty unless they are to be kept."""
    v, couplings = _TritonRouting.apply(
        u.contiguous(), weight, bias, iterations, leaky, detach, keep_couplings
    )
    return v, couplings.detach() if detach else couplings


class _TritonRouting(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        u: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        iterations: int,
        leaky: bool,
        detach: bool,
        keep: bool,
    ) -> tuple[Tensor, Tensor]:
        v, couplings, state = _forward(u, weight, bias, iterations, leaky, keep)
        ctx.save_for_backward(u, weight, state)
        ctx.leaky, ctx.detach, ctx.keep, ctx.has_bias = leaky, detach, keep, bias is not None
        return v, couplings

    @staticmethod
    def backward(ctx: Any, grad_v: Tensor, grad_c: Tensor) -> tuple[Tensor | None, ...]:
        custom.refuse_second_derivatives()
        u, weight, state = ctx.saved_tensors
        grad_u, grad_weight, grad_bias = _backward(
            u, weight, state, grad_v, grad_c if ctx.keep else None, ctx.leaky, ctx.detach
        )
        return grad_u, grad_weight, grad_bias if ctx.has_bias else None, None, None, None, None


@gpu.operator("triton_dynamic_routing", "torchcaps.ops.dynamic.triton_launch:forward")
def _forward(
    u: Tensor, weight: Tensor, bias: Tensor | None, iterations: int, leaky: bool, keep: bool
) -> tuple[Tensor, Tensor, Tensor]:
    (B, I, _), (_, J, _, D) = u.shape, weight.shape
    couplings = u.new_empty((iterations, B, I, J) if keep else (0,))
    return u.new_empty(B, J, D), couplings, u.new_empty(2 * iterations - 1, B, J, D)


@gpu.operator("triton_dynamic_routing_backward", "torchcaps.ops.dynamic.triton_launch:backward")
def _backward(
    u: Tensor,
    weight: Tensor,
    state: Tensor,
    grad_v: Tensor,
    grad_couplings: Tensor | None,
    leaky: bool,
    detach: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    return u.new_empty(u.shape), u.new_empty(weight.shape), u.new_empty(grad_v.shape[1:])


def _compare(device: torch.device) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Every kernel and option at once, on sizes that fill no tile and span several."""
    return gpu.compare(
        "dynamic routing",
        device,
        {"u": (19, 10, 7), "weight": (5, 3, 7, 12), "bias": (3, 12)},
        lambda u, weight, bias: route(u, weight, bias, 3, True, False, True),
        lambda u, weight, bias: reference.route(u, weight, bias, 3, True, False),
    )
