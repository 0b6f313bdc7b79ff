"""Attention routing on the kernel in csrc/attention_routing.cpp."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchcaps._native import Buffer, call, new
from torchcaps.ops.custom import operator, refuse_second_derivatives


def route(votes: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """As the reference, for float32 or bfloat16 votes; the weight and the results are float32."""
    N, M, D = votes.shape[-3:]
    # A grouped convolution writes [..., M, N, D]. The kernel reads either order in place.
    input_major = votes.stride(-2) > votes.stride(-3)
    stored = votes.transpose(-3, -2) if input_major else votes
    rows = stored.reshape(-1, *stored.shape[-3:]).contiguous()
    run = _Routing.apply if torch.is_grad_enabled() else _forward
    s, couplings = run(rows, weight.contiguous(), input_major)
    return s.view(*votes.shape[:-3], N, D), couplings.view(*votes.shape[:-3], N, M)


class _Routing(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, votes: Tensor, weight: Tensor, input_major: bool
    ) -> tuple[Tensor, Tensor]:
        s, couplings = _forward(votes, weight, input_major)
        ctx.save_for_backward(votes, weight, couplings)
        ctx.input_major = input_major
        return s, couplings

    @staticmethod
    def backward(ctx: Any, grad_s: Tensor, grad_couplings: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        votes, weight, couplings = ctx.saved_tensors
        grads = grad_s.contiguous(), grad_couplings.contiguous()
        return *_backward(votes, weight, couplings, *grads, ctx.input_major), None


def _sizes(votes: Tensor, weight: Tensor) -> tuple[int, int, int, int]:
    N, M, _, D = weight.shape
    if weight.numel() == 0:
        raise ValueError(f"weight: expected no empty axis, received {list(weight.shape)}")
    return len(votes), N, M, D


@operator("attention_routing_forward")
def _forward(votes: Tensor, weight: Tensor, input_major: bool) -> Iterator[tuple[Tensor, Tensor]]:
    R, (N, M, _, D) = votes.shape[0], weight.shape
    s, couplings = new(votes, (R, N, D)), new(votes, (R, N, M))
    yield s, couplings
    R, N, M, D = sizes = _sizes(votes, weight)
    call(
        "attention_routing_forward",
        Buffer(votes, (R, M, N, D) if input_major else (R, N, M, D), votes.dtype),
        Buffer(weight, (N, M, M, D)),
        Buffer(s, (R, N, D)),
        Buffer(couplings, (R, N, M)),
        *sizes,
        input_major,
        votes.dtype == torch.bfloat16,
    )


@operator("attention_routing_backward")
def _backward(
    votes: Tensor,
    weight: Tensor,
    couplings: Tensor,
    grad_s: Tensor,
    grad_couplings: Tensor,
    input_major: bool,
) -> Iterator[tuple[Tensor, Tensor]]:
    grad_votes, grad_weight = new(votes, votes.shape, votes.dtype), new(votes, weight.shape)
    yield grad_votes, grad_weight
    R, N, M, D = sizes = _sizes(votes, weight)
    stored = (R, M, N, D) if input_major else (R, N, M, D)
    call(
        "attention_routing_backward",
        Buffer(votes, stored, votes.dtype),
        Buffer(weight, (N, M, M, D)),
        Buffer(couplings, (R, N, M)),
        Buffer(grad_s, (R, N, D)),
        Buffer(grad_couplings, (R, N, M)),
        Buffer(grad_votes, stored, votes.dtype),
        Buffer(grad_weight, (N, M, M, D)),
        *sizes,
        input_major,
        votes.dtype == torch.bfloat16,
    )
