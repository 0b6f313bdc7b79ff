"""Dynamic routing whose sums are weighted, but whose logits come from the unscaled votes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchcaps.ops import votes
from torchcaps.ops.precision import result_dtype, without_autocast
from torchcaps.ops.squashing.reference import squash


def route(
    u: Tensor,
    weight: Tensor,
    activation: Tensor,
    bias: Tensor | None,
    iterations: int,
    leaky: bool,
    detach: bool,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """As the reference, with v[j] = squash(Σ_i activation[i] · c[i,j] · vote[i,j] + bias[j]).

    No scaling of `u` gives this on the fused kernels, since it would scale the logits too. Like
    them, it stores no votes.
    """
    x, weight = votes.routing_inputs(u, weight, mask)
    a, dtype = votes.input_weights(activation, u, mask), result_dtype(u)
    logits, couplings = x.new_zeros(*x.shape[:2], weight.shape[1]), []
    with without_autocast(u):
        for iteration in range(iterations):
            c = F.pad(logits, (1, 0)).softmax(2)[:, :, 1:] if leaky else logits.softmax(2)
            couplings.append(c.detach() if detach else c)
            s = votes.sum_votes(a * couplings[-1], x, weight)
            v = squash(s if bias is None else s + bias)
            if iteration < iterations - 1:
                logits = logits + votes.agreement(x, weight, v)
    return v.to(dtype), votes.masked(torch.stack(couplings), mask).to(dtype)
