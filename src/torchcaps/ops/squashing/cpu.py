"""Squash on the kernel in csrc/squash.cpp."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchcaps._native import Buffer, call, new
from torchcaps.ops.custom import operator, refuse_second_derivatives


def squash(s: Tensor) -> Tensor:
    """As the reference along the last axis, for float32 or bfloat16; the result is float32."""
    return _Squash.apply(s.contiguous())


class _Squash(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, s: Tensor) -> Tensor:
        ctx.save_for_backward(s)
        return _forward(s)

    @staticmethod
    def backward(ctx: Any, grad_v: Tensor) -> Tensor:
        refuse_second_derivatives()
        return _backward(ctx.saved_tensors[0], grad_v.contiguous())


def _sizes(s: Tensor) -> tuple[int, int, bool]:
    if s.shape[-1] == 0:
        raise ValueError(f"s: expected capsules with elements, received {list(s.shape)}")
    return s.numel() // s.shape[-1], s.shape[-1], s.dtype == torch.bfloat16


@operator("squash_forward")
def _forward(s: Tensor) -> Iterator[Tensor]:
    v = new(s, s.shape)
    yield v
    call("squash_forward", Buffer(s, s.shape, s.dtype), Buffer(v, s.shape), *_sizes(s))


@operator("squash_backward")
def _backward(s: Tensor, grad_v: Tensor) -> Iterator[Tensor]:
    grad_s = new(s, s.shape, s.dtype)
    yield grad_s
    buffers = Buffer(s, s.shape, s.dtype), Buffer(grad_v, s.shape), Buffer(grad_s, s.shape, s.dtype)
    call("squash_gradient", *buffers, *_sizes(s))
