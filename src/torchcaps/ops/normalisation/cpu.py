"""Batch norm and an optional ReLU on the kernel in csrc/batch_norm.cpp."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchcaps._native import Buffer, call, new
from torchcaps.ops.custom import operator, refuse_second_derivatives


def normalise(
    x: Tensor, weight: Tensor, bias: Tensor, statistics: Tensor | None, epsilon: float, relu: bool
) -> tuple[Tensor, Tensor]:
    """Normalises x [..., C] by `statistics` [2, C], its mean and variance, or else by its own.

    Returns the result, and the statistics that were used.
    """
    run = _BatchNorm.apply if torch.is_grad_enabled() else _forward
    y, used = run(x.contiguous(), weight, bias, statistics, epsilon, relu)
    return y, used.detach()


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        given: Tensor | None,
        epsilon: float,
        relu: bool,
    ) -> tuple[Tensor, Tensor]:
        y, statistics = _forward(x, weight, bias, given, epsilon, relu)
        ctx.save_for_backward(x, weight, bias, statistics)
        ctx.options = epsilon, given is None, relu
        return y, statistics

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        x, weight, bias, statistics = ctx.saved_tensors
        grads = _backward(x, weight, bias, statistics, grad_y.contiguous(), *ctx.options)
        return *grads, None, None, None


def _sizes(x: Tensor) -> tuple[int, int]:
    if x.numel() == 0:
        raise ValueError(f"x: expected no empty axis, received {list(x.shape)}")
    return x.numel() // x.shape[-1], x.shape[-1]


@operator("batch_norm_forward")
def _forward(
    x: Tensor, weight: Tensor, bias: Tensor, given: Tensor | None, epsilon: float, relu: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    y, statistics = new(x, x.shape, x.dtype), new(x, (2, x.shape[-1]))
    yield y, statistics
    rows, C = _sizes(x)
    if given is not None:
        statistics.copy_(given)
    call(
        "batch_norm_forward",
        Buffer(x, x.shape, x.dtype),
        Buffer(weight, (C,)),
        Buffer(bias, (C,)),
        Buffer(statistics, (2, C)),
        Buffer(y, x.shape, x.dtype),
        rows,
        C,
        float(epsilon),
        given is None,
        relu,
        x.dtype == torch.bfloat16,
    )


@operator("batch_norm_backward")
def _backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    statistics: Tensor,
    grad_y: Tensor,
    epsilon: float,
    training: bool,
    relu: bool,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    grad_x = new(x, x.shape, x.dtype)
    grad_weight = new(x, x.shape[-1:])
    grad_bias = new(x, x.shape[-1:])
    yield grad_x, grad_weight, grad_bias
    rows, C = _sizes(x)
    call(
        "batch_norm_backward",
        Buffer(x, x.shape, x.dtype),
        Buffer(weight, (C,)),
        Buffer(bias, (C,)),
        Buffer(statistics, (2, C)),
        Buffer(grad_y, x.shape, x.dtype),
        Buffer(grad_x, x.shape, x.dtype),
        Buffer(grad_weight, (C,)),
        Buffer(grad_bias, (C,)),
        rows,
        C,
        float(epsilon),
        training,
        relu,
        x.dtype == torch.bfloat16,
    )
