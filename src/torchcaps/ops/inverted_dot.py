"""Inverted dot-product attention routing: Tsai, Srivastava, Goh and Salakhutdinov (ICLR 2020)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchcaps.ops import votes
from torchcaps.ops.backends import Backend
from torchcaps.ops.checks import check_counts
from torchcaps.ops.precision import result_dtype, without_autocast
from torchcaps.ops.vote_sums import vote_sums


def inverted_dot_routing(
    u: Tensor,
    weight: Tensor,
    *,
    norm_weight: Tensor,
    norm_bias: Tensor,
    iterations: int = 2,
    mask: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Lets the outputs compete for each input. After the layer norm, length is no score.

        c = 1 / J
        repeat `iterations` times:
            pose[j] = layer_norm(Σ_i c[i,j] · vote[i,j])        left out if D is 1
            c[i,:]  = softmax over j of vote[i,:] · pose[:] / √D

    Args:
        u: Input poses [B, I, K].
        weight: [T, J, K, D] with T dividing I: vote[i,j] = u[i] · weight[i mod T, j].
        norm_weight: [D].
        norm_bias: [D].
        iterations: How many times the poses are computed; the first couplings are uniform.
        mask: Boolean [B, I], false for padding.
        backend: "auto", "reference" or "cpu".

    Examples:
        >>> u, weight = torch.randn(1, 3, 4), torch.randn(3, 2, 4, 8)
        >>> norm = {"norm_weight": torch.ones(8), "norm_bias": torch.zeros(8)}
        >>> inverted_dot_routing(u, weight, **norm, iterations=2).shape
        torch.Size([1, 2, 8])
    """
    return route(u, weight, norm_weight, norm_bias, iterations, None, mask, backend)[0]


def route(
    u: Tensor,
    weight: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    iterations: int,
    activation: Tensor | None,
    mask: Tensor | None,
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    """Returns the poses and the couplings [iterations, B, I, J]. `activation` weighs the votes."""
    check_counts(iterations=iterations)
    x, weight = votes.routing_inputs(u, weight, mask)
    (_, J, _, D), dtype = weight.shape, result_dtype(u)
    norm_weight = votes.checked("norm_weight", norm_weight, (D,), u)
    norm_bias = votes.checked("norm_bias", norm_bias, (D,), u)
    a = votes.input_weights(activation, u, mask)
    couplings = [x.new_full((*x.shape[:2], J), 1 / J)]
    with without_autocast(u):
        sums = vote_sums(x, weight, backend)
        for iteration in range(iterations):
            s = sums.weighted(a * couplings[-1])
            poses = F.layer_norm(s, (D,), norm_weight, norm_bias) if D > 1 else s
            if iteration < iterations - 1:
                couplings.append(sums.agreement(poses / math.sqrt(D)).softmax(2))
    return poses.to(dtype), votes.masked(torch.stack(couplings), mask).to(dtype)
