"""Squash on the kernel in csrc/squash.cpp."""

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


def _forward_outputs(s: Tensor) -> Tensor:
    return new(s, s.shape)


@operator("squash_forward", _forward_outputs)
def _forward(v: Tensor, s: Tensor) -> None:
    call("squash_forward", Buffer(s, s.shape, s.dtype), Buffer(v, s.shape), *_sizes(s))


def _backward_outputs(s: Tensor, grad_v: Tensor) -> Tensor:
    return new(s, s.shape, s.dtype)


@operator("squash_backward", _backward_outputs)
def _backward(grad_s: Tensor, s: Tensor, grad_v: Tensor) -> None:
    buffers = Buffer(s, s.shape, s.dtype), Buffer(grad_v, s.shape), Buffer(grad_s, s.shape, s.dtype)
    call("squash_gradient", *buffers, *_sizes(s))
