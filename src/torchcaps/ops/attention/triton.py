"""Attention routing on Triton, as operators that `torch.compile` can trace."""

import math
from typing import Any

import torch
from torch import Tensor

from torchcaps.ops import custom, gpu
from torchcaps.ops.attention import reference
from torchcaps.ops.backends import Backend
from torchcaps.ops.gpu_trial import Input, Trial

_MAX_CHANNELS = 256  # The softmax holds all M logits in one tile.


def unsupported_reason(
    votes: Tensor, weight: Tensor, tensor_cores: bool, requested: Backend
) -> str | None:
    """Why the kernels cannot take this call, or None."""
    if weight.shape[1] > _MAX_CHANNELS:
        return f"it routes at most {_MAX_CHANNELS} input channels"
    return custom.unsupported_reason(votes, weight) or gpu.unsupported_reason(
        requested, (votes, weight), _trial, (math.prod(votes.shape[:-3]),), (tensor_cores,)
    )


def route(votes: Tensor, weight: Tensor, tensor_cores: bool) -> tuple[Tensor, Tensor]:
    """As the reference, for float32."""
    leading, (N, M, D) = votes.shape[:-3], votes.shape[-3:]
    # The kernels read [R, M, N, D], which is how the layers' transform leaves the votes.
    rows = votes.transpose(-3, -2).unsqueeze(0).flatten(0, -4).contiguous()
    s, couplings = _TritonAttention.apply(rows, weight, tensor_cores)
    return s.view(*leading, N, D), couplings.view(*leading, N, M)


class _TritonAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, votes: Tensor, weight: Tensor, tensor_cores: bool
    ) -> tuple[Tensor, Tensor]:
        s, couplings = _forward(votes, weight, tensor_cores)
        ctx.tensor_cores = tensor_cores
        ctx.save_for_backward(votes, weight, couplings)
        return s, couplings

    @staticmethod
    def backward(ctx: Any, grad_s: Tensor, grad_couplings: Tensor) -> tuple[Tensor | None, ...]:
        custom.refuse_second_derivatives()
        votes, weight, couplings = ctx.saved_tensors
        return *_backward(votes, weight, couplings, grad_s, grad_couplings, ctx.tensor_cores), None


@gpu.operator("triton_attention_routing", "torchcaps.ops.attention.triton_launch:forward")
def _forward(votes: Tensor, weight: Tensor, tensor_cores: bool) -> tuple[Tensor, Tensor]:
    R, M, N, D = votes.shape
    return votes.new_empty(R, N, D), votes.new_empty(R, N, M)


@gpu.operator("triton_attention_routing_backward", "torchcaps.ops.attention.triton_launch:backward")
def _backward(
    votes: Tensor,
    weight: Tensor,
    couplings: Tensor,
    grad_s: Tensor,
    grad_couplings: Tensor,
    tensor_cores: bool,
) -> tuple[Tensor, Tensor]:
    return votes.new_empty(votes.shape), votes.new_empty(weight.shape)


def _trial(amounts: tuple[int, ...], shape: tuple[int, ...], options: tuple[Any, ...]) -> Trial:
    (R,), (N, M, _, D), (tensor_cores,) = amounts, shape, options
    return Trial(
        "attention routing",
        [Input("votes", (R, M, N, D), 1.0), Input("weight", shape, (M * D) ** -0.5)],
        lambda votes, weight: route(votes.transpose(1, 2), weight, tensor_cores),
        lambda votes, weight: reference.route(votes.transpose(1, 2), weight),
        N * M * D,
        tensor_cores,
    )
