"""Self-attention routing: Mazzia, Salvetti and Chiaberge, "Efficient-CapsNet" (2021)."""

import math

import torch
from torch import Tensor

from torchcaps.ops import votes
from torchcaps.ops.backends import Backend
from torchcaps.ops.precision import at_least_float32, result_dtype, without_autocast
from torchcaps.ops.vote_sums import vote_sums


def exponential_squash(s: Tensor) -> Tensor:
    """Efficient-CapsNet's squash along the last axis: (1 − exp(−|s|)) · s / |s|."""
    wide = at_least_float32(s)
    # expm1 keeps short vectors; the clamp gives the limit, s itself, and its gradient at zero.
    length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).clamp(min=1e-12)
    return (wide * (-torch.expm1(-length) / length)).to(s.dtype)


def self_attention_routing(
    u: Tensor,
    weight: Tensor,
    *,
    prior: Tensor,
    mask: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Routes in one pass, by each vote's agreement with the sum of all votes.

        c[i,:] = softmax over j of vote[i,:] · (Σ_p vote[p,:]) / √D
        s[j]   = Σ_i (c[i,j] + prior[i,j]) · vote[i,j]
        v[j]   = (1 − exp(−|s[j]|)) · s[j] / |s[j]|

    Args:
        u: Input capsules [B, I, K].
        weight: [T, J, K, D] with T dividing I: vote[i,j] = u[i] · weight[i mod T, j].
        prior: [T, J].
        mask: Boolean [B, I], false for padding.
        backend: "auto", "reference" or "cpu".

    Examples:
        >>> u, weight = torch.randn(1, 3, 4), torch.randn(3, 2, 4, 8)
        >>> self_attention_routing(u, weight, prior=torch.zeros(3, 2)).shape
        torch.Size([1, 2, 8])
    """
    return route(u, weight, prior, None, mask, backend)[0]


def route(
    u: Tensor,
    weight: Tensor,
    prior: Tensor,
    activation: Tensor | None,
    mask: Tensor | None,
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    """Returns the poses and the couplings [B, I, J]. `activation` weighs the votes in both sums."""
    x, weight = votes.routing_inputs(u, weight, mask)
    (T, J, _, D), dtype = weight.shape, result_dtype(u)
    prior = votes.each_input(votes.checked("prior", prior, (T, J), u), u.shape[1])
    a = votes.input_weights(activation, u, mask)
    with without_autocast(u):
        sums = vote_sums(x, weight, backend)
        total = sums.weighted(a.expand(-1, -1, J))
        c = sums.agreement(total / math.sqrt(D)).softmax(2)
        v = exponential_squash(sums.weighted(a * (c + prior)))
    return v.to(dtype), votes.masked(c, mask).to(dtype)
