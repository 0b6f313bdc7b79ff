"""One iteration of the factorised form, on the fused kernel in csrc/factorised_routing.cpp."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchcaps._native import Buffer, call, new
from torchcaps.ops.custom import operator, refuse_second_derivatives


def pool(x: Tensor, keys: Tensor, a: Tensor | None, leaky: bool, detach: bool) -> Tensor:
    """The first result of `factorised.pool`, for float32."""
    a = None if a is None else a.contiguous()
    keys = keys.detach() if detach else keys
    return _Pool.apply(x.contiguous(), keys.contiguous(), a, leaky, detach)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, keys: Tensor, a: Tensor | None, leaky: bool, detach: bool
    ) -> Tensor:
        ctx.save_for_backward(x, keys, a)
        ctx.options = leaky, detach
        return _forward(x, keys, a, leaky)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        x, keys, a = ctx.saved_tensors
        grad_x, grad_keys, grad_a = _backward(x, keys, a, grad.contiguous(), *ctx.options)
        return grad_x, grad_keys, None if a is None else grad_a, None, None


@operator("factorised_routing_forward")
def _forward(x: Tensor, keys: Tensor, a: Tensor | None, leaky: bool) -> Iterator[Tensor]:
    pooled = new(x, keys.shape)
    yield pooled
    (B, P, T, K), J = x.shape, keys.shape[2]
    call(
        "factorised_routing_forward",
        Buffer(x, (B, P, T, K)),
        Buffer(keys, (B, T, J, K)),
        Buffer(a, (B, P, T, 1)),
        Buffer(pooled, (B, T, J, K)),
        *(B, P, T, J, K, leaky),
    )


@operator("factorised_routing_backward")
def _backward(
    x: Tensor, keys: Tensor, a: Tensor | None, grad: Tensor, leaky: bool, detach: bool
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    grad_x = new(x, x.shape)
    grad_keys = new(x, keys.shape)
    grad_a = new(x, (0,) if a is None else a.shape)
    yield grad_x, grad_keys, grad_a
    (B, P, T, K), J = x.shape, keys.shape[2]
    call(
        "factorised_routing_backward",
        Buffer(x, (B, P, T, K)),
        Buffer(keys, (B, T, J, K)),
        Buffer(a, (B, P, T, 1)),
        Buffer(grad, (B, T, J, K)),
        Buffer(grad_x, (B, P, T, K)),
        Buffer(grad_keys, (B, T, J, K)),
        Buffer(None if a is None else grad_a, (B, P, T, 1)),
        *(B, P, T, J, K, leaky, detach),
    )
