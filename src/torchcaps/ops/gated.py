"""Self-Routing: Hahn, Pyeon and Kim, "Self-Routing Capsule Networks" (NeurIPS 2019)."""

import torch
from torch import Tensor

from torchcaps.ops import votes
from torchcaps.ops.backends import Backend
from torchcaps.ops.precision import result_dtype, without_autocast
from torchcaps.ops.vote_sums import vote_sums


def self_routing(
    u: Tensor,
    weight: Tensor,
    *,
    activation: Tensor,
    gate_weight: Tensor,
    gate_bias: Tensor,
    mask: Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Lets each input choose its outputs by a gate of its own. Returns poses and activations.

        c[i,:]  = softmax over j of u[i] · gate_weight[i,:] + gate_bias[i,:]
        m[j]    = Σ_i c[i,j] · activation[i]
        pose[j] = Σ_i c[i,j] · activation[i] · vote[i,j] / m[j]
        a[j]    = m[j] / Σ_i activation[i]

    Where no input is active, both results are 0.

    Args:
        u: Input poses [B, I, K].
        weight: [T, J, K, D] with T dividing I: vote[i,j] = u[i] · weight[i mod T, j].
        activation: [B, I] in 0..1.
        gate_weight: [T, J, K].
        gate_bias: [T, J].
        mask: Boolean [B, I], false for padding.
        backend: "auto", "reference" or "cpu".

    Examples:
        >>> u, weight = torch.randn(1, 3, 4), torch.randn(3, 2, 4, 8)
        >>> gate = {"gate_weight": torch.zeros(3, 2, 4), "gate_bias": torch.zeros(3, 2)}
        >>> self_routing(u, weight, activation=torch.ones(1, 3), **gate)[1]
        tensor([[0.5000, 0.5000]])
    """
    return route(u, weight, activation, gate_weight, gate_bias, mask, backend)[:2]


def route(
    u: Tensor,
    weight: Tensor,
    activation: Tensor,
    gate_weight: Tensor,
    gate_bias: Tensor,
    mask: Tensor | None,
    backend: Backend,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the poses, the activations and the couplings [B, I, J]."""
    x, weight = votes.routing_inputs(u, weight, mask)
    (T, J, K, _), dtype = weight.shape, result_dtype(u)
    gate_weight = votes.checked("gate_weight", gate_weight, (T, J, K), u)
    gate_bias = votes.checked("gate_bias", gate_bias, (T, J), u)
    a = votes.input_weights(activation, u, mask)
    with without_autocast(u):
        logits = torch.einsum("bptk,tjk->bptj", votes.by_matrix(x, T), gate_weight) + gate_bias
        c = logits.flatten(1, 2).softmax(2)
        w = c * a
        m = w.sum(1)
        poses = votes.divide(vote_sums(x, weight, backend).weighted(w), m.unsqueeze(2))
    return poses.to(dtype), votes.divide(m, a.sum(1)).to(dtype), votes.masked(c, mask).to(dtype)
