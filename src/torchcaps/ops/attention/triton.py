"""Attention routing on Triton, as operators that `torch.compile` can trace."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchcaps.ops import custom, gpu
from torchcaps.ops.attention import reference
from torchcaps.ops.backends import Backend

_MAX_CHANNELS = 256  # The softmax holds all M logits in one tile.


def unsupported_reason(votes: Tensor, weight: Tensor, requested: Backend) -> str | None:
    """Why the kernels cannot take this call, or None."""
    if weight.shape[1] > _MAX_CHANNELS:
        return f"it routes at most {_MAX_CHANNELS} input channels"
    return custom.unsupported_reason(votes, weight) or gpu.unsupported_reason(
        votes, requested, _compare
    )


def route(votes: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """As the reference, for float32."""
    leading, (N, M, D) = votes.shape[:-3], votes.shape[-3:]
    s, couplings = _TritonAttention.apply(votes.unsqueeze(0).flatten(0, -4), weight)
    return s.view(*leading, N, D), couplings.view(*leading, N, M)


class _TritonAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, votes: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        s, couplings = _forward(votes, weight)
        ctx.save_for_backward(votes, weight, couplings)
        return s, couplings

    @staticmethod
    def backward(ctx: Any, grad_s: Tensor, grad_couplings: Tensor) -> tuple[Tensor, Tensor]:
        custom.refuse_second_derivatives()
        votes, weight, couplings = ctx.saved_tensors
        return _backward(votes, weight, couplings, grad_s, grad_couplings)


@gpu.operator("triton_attention_routing", "torchcaps.ops.attention.triton_launch:forward")
def _forward(votes: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    R, N, M, D = votes.shape
    return votes.new_empty(R, N, D), votes.new_empty(R, N, M)


@gpu.operator("triton_attention_routing_backward", "torchcaps.ops.attention.triton_launch:backward")
def _backward(
    votes: Tensor, weight: Tensor, couplings: Tensor, grad_s: Tensor, grad_couplings: Tensor
) -> tuple[Tensor, Tensor]:
    return votes.new_empty(votes.shape), votes.new_empty(weight.shape)


def _compare(device: torch.device) -> Iterator[tuple[str, Tensor, Tensor]]:
    shapes = {"votes": (19, 2, 5, 14), "weight": (2, 5, 5, 14)}
    return gpu.compare("attention routing", device, shapes, route, reference.route)
