"""Dynamic routing on the fused kernel in csrc/dynamic_routing.cpp."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchcaps._native import Buffer, call, new
from torchcaps.ops.custom import operator, refuse_second_derivatives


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
    bias = None if bias is None else bias.contiguous()
    options = iterations, leaky, detach, keep_couplings
    v, couplings = _Routing.apply(u.contiguous(), weight.contiguous(), bias, *options)
    return v, couplings.detach() if detach else couplings


class _Routing(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        u: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        iterations: int,
        leaky: bool,
        detach: bool,
        keep_couplings: bool,
    ) -> tuple[Tensor, Tensor]:
        v, sums, couplings = _forward(u, weight, bias, iterations, leaky, keep_couplings)
        ctx.save_for_backward(u, weight, sums)
        ctx.options = leaky, detach, keep_couplings, bias is not None
        return v, couplings

    @staticmethod
    def backward(ctx: Any, grad_v: Tensor, grad_couplings: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        leaky, detach, keep_couplings, has_bias = ctx.options
        u, weight, sums = ctx.saved_tensors
        extra = grad_couplings.contiguous() if keep_couplings else None
        grad_u, grad_weight, grad_bias = _backward(
            u, weight, sums, grad_v.contiguous(), extra, leaky, detach
        )
        return grad_u, grad_weight, grad_bias if has_bias else None, None, None, None, None


def _sizes(u: Tensor, weight: Tensor, iterations: int) -> tuple[int, ...]:
    (B, I, K), (T, J, _, D) = u.shape, weight.shape
    if min(T, J, K, D, iterations) < 1 or I % T:
        raise ValueError(f"cannot route {[*u.shape]} by {[*weight.shape]} {iterations} times")
    return B, I, T, J, K, D, iterations


@operator("dynamic_routing_forward")
def _forward(
    u: Tensor, weight: Tensor, bias: Tensor | None, iterations: int, leaky: bool, keep: bool
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    (B, I, _), (_, J, _, D) = u.shape, weight.shape
    couplings = new(u, (iterations, B, I, J) if keep else (0,))
    v, sums = new(u, (B, J, D)), new(u, (iterations, B, J, D))
    yield v, sums, couplings
    B, I, T, J, K, D, _ = sizes = _sizes(u, weight, iterations)
    call(
        "dynamic_routing_forward",
        Buffer(u, (B, I, K)),
        Buffer(weight, (T, J, K, D)),
        Buffer(bias, (J, D)),
        Buffer(v, (B, J, D)),
        Buffer(sums, (iterations, B, J, D)),
        Buffer(couplings if keep else None, (iterations, B, I, J)),
        *sizes,
        leaky,
    )


@operator("dynamic_routing_backward")
def _backward(
    u: Tensor,
    weight: Tensor,
    sums: Tensor,
    grad_v: Tensor,
    grad_couplings: Tensor | None,
    leaky: bool,
    detach: bool,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    grad_u = new(u, u.shape)
    grad_weight = new(u, weight.shape)
    grad_bias = new(u, (weight.shape[1], weight.shape[3]))
    yield grad_u, grad_weight, grad_bias
    B, I, T, J, K, D, iterations = sizes = _sizes(u, weight, len(sums))
    call(
        "dynamic_routing_backward",
        Buffer(u, (B, I, K)),
        Buffer(weight, (T, J, K, D)),
        Buffer(sums, (iterations, B, J, D)),
        Buffer(grad_v, (B, J, D)),
        Buffer(grad_couplings, (iterations, B, I, J)),
        Buffer(grad_u, (B, I, K)),
        Buffer(grad_weight, (T, J, K, D)),
        Buffer(grad_bias, (J, D)),
        *sizes,
        leaky,
        detach,
    )
