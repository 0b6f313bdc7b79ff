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
    keep_couplings: bool,
) -> tuple[Tensor, Tensor | None]:
    """As the reference, with v[j] = squash(Σ_i activation[i] · c[i,j] · vote[i,j] + bias[j]).

    No scaling of `u` gives this on the fused kernels, since it would scale the logits too. Like
    them, it stores no votes.
    """
    x, weight = votes.routing_inputs(u, weight, mask)
    a, dtype = votes.input_weights(activation, u, mask), result_dtype(u)
    T, J = weight.shape[:2]
    # With the positions P last, the softmax is vectorised and each product is a plain bmm.
    x, a = (votes.by_matrix(each, T).transpose(1, 2).contiguous() for each in (x, a))
    weighted = a * x  # [B, T, P, K]
    logits, couplings = x.new_zeros(x.shape[0], T, J, x.shape[2]), []
    c = torch.full_like(logits, 1 / (J + leaky))
    with without_autocast(u):
        for iteration in range(iterations):
            couplings.append(c.detach() if detach else c)
            s = torch.einsum("btjk,tjkd->bjd", couplings[-1] @ weighted, weight)
            v = squash(s if bias is None else s + bias)
            if iteration < iterations - 1:
                logits = logits + torch.einsum("tjkd,bjd->btjk", weight, v) @ x.mT
                c = F.pad(logits, (0, 0, 1, 0)).softmax(2)[:, :, 1:] if leaky else logits.softmax(2)
    if not keep_couplings:
        return v.to(dtype), None
    c = torch.stack(couplings).movedim(4, 2).flatten(2, 3)
    return v.to(dtype), votes.masked(c, mask).to(dtype)
