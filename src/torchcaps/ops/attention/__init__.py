"""Attention routing: the checks and the choice of back end."""

from typing import Literal, overload

import torch
from torch import Tensor

from torchcaps.ops.attention import cpu, reference, triton
from torchcaps.ops.backends import Backend, accepts, check_backend, cpu_accepts
from torchcaps.ops.checks import check_alike, check_floating, check_shape
from torchcaps.ops.precision import at_least_float32, autocast_is_on, result_dtype, without_autocast


@overload
def attention_routing(
    votes: Tensor, weight: Tensor, *, return_couplings: Literal[False] = ..., backend: Backend = ...
) -> Tensor: ...
@overload
def attention_routing(
    votes: Tensor, weight: Tensor, *, return_couplings: bool, backend: Backend = ...
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention_routing(
    votes: Tensor, weight: Tensor, *, return_couplings: bool = False, backend: Backend = "auto"
) -> Tensor | tuple[Tensor, Tensor]:
    """Routes M input channels to each of N output channels in one pass.

        logit[n,m] = Σ_p Σ_d weight[n,m,p,d] · votes[n,p,d]
        c[n,:]     = softmax over m of logit[n,:]
        s[n]       = Σ_m c[n,m] · votes[n,m]

    Sums are taken in float32 or better. The result has the votes' dtype, or float32 under autocast.

    Args:
        votes: [..., N, M, D].
        weight: [N, M, M, D], shared by all leading axes.
        return_couplings: Also returns c as [..., N, M].
        backend: "auto", "reference", "cpu" or "triton".

    Returns:
        The sums s [..., N, D], and the couplings if asked for.

    Examples:
        >>> votes = torch.tensor([[[1.0, 0.0], [0.0, 1.0]]])
        >>> attention_routing(votes, torch.zeros(1, 2, 2, 2))
        tensor([[0.5000, 0.5000]])
    """
    check_backend(backend)
    check_floating("votes", votes)
    check_shape("votes", votes, ("...", "N", "M", "D"))
    N, M, D = votes.shape[-3:]
    check_alike("weight", weight, votes)
    check_shape("weight", weight, (N, M, M, D))
    if weight.numel() == 0:
        raise ValueError(f"votes: expected N, M and D of at least 1, received {list(votes.shape)}")
    dtype, mixed = result_dtype(votes), autocast_is_on(votes)
    with without_autocast(votes):
        # The CPU kernel reads bfloat16 votes as they are; they are the layer's largest tensor.
        stored = votes if votes.dtype == torch.bfloat16 else at_least_float32(votes)
        if cpu_accepts(backend, stored, weight):
            s, couplings = cpu.route(stored, at_least_float32(weight))
        else:
            s, couplings = _route(at_least_float32(votes), at_least_float32(weight), mixed, backend)
    return (s.to(dtype), couplings.to(dtype)) if return_couplings else s.to(dtype)


def _route(
    votes: Tensor, weight: Tensor, tensor_cores: bool, backend: Backend
) -> tuple[Tensor, Tensor]:
    if accepts("triton", backend, triton.unsupported_reason(votes, weight, tensor_cores, backend)):
        return triton.route(votes, weight, tensor_cores)
    return reference.route(votes, weight)
