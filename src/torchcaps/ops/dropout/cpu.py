"""Dropout on the kernel in csrc/dropout.cpp."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchcaps._native import Buffer, call, new
from torchcaps.ops.custom import operator, refuse_second_derivatives
from torchcaps.ops.dropout.reference import FRACTION_BITS, threshold


def drop(x: Tensor, key: Tensor, p: float) -> Tensor:
    """As the reference, without storing the mask."""
    return _Dropout.apply(x.contiguous(), key, p)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, key: Tensor, p: float) -> Tensor:
        ctx.save_for_backward(key)
        ctx.p = p
        return _drop(x, key, p)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        return _drop(grad.contiguous(), ctx.saved_tensors[0], ctx.p), None, None


@operator("dropout")
def _drop(x: Tensor, key: Tensor, p: float) -> Iterator[Tensor]:
    y = new(x, x.shape, x.dtype)
    yield y
    first, second = key.tolist()
    call(
        "dropout",
        Buffer(x, x.shape, x.dtype),
        [first, second],
        Buffer(y, x.shape, x.dtype),
        x.numel(),
        threshold(p) << (32 - FRACTION_BITS),
        1 / (1 - p),
        x.dtype == torch.bfloat16,
    )
