"""Dynamic routing without votes, for matrices that many positions share.

A logit is u[i] · (weight[t,j] · v[j]) and a sum is (Σ_i c[i,j] · u[i]) · weight[t,j], which takes
K products for each (i, j) in place of K·D.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchcaps.ops.dynamic import factorised_cpu
from torchcaps.ops.squashing.reference import squash
from torchcaps.ops.votes import by_matrix


def route(
    u: Tensor,
    weight: Tensor,
    activation: Tensor | None,
    bias: Tensor | None,
    iterations: int,
    leaky: bool,
    detach: bool,
    sharpness: float = 1.0,
    *,
    fused: bool = False,
) -> tuple[Tensor, Tensor]:
    """As the reference, with v[j] = squash(Σ_i activation[i] · c[i,j] · vote[i,j] + bias[j]).

    `activation` is [B, I, 1]. The `fused` kernel keeps no couplings, so they are then empty.
    """
    T, J = weight.shape[:2]
    x, a = by_matrix(u, T), None if activation is None else by_matrix(activation, T)
    even = 1 / (J + leaky)
    s = even * torch.einsum("btk,tjkd->bjd", (x if a is None else a * x).sum(1), weight)
    v = earlier = squash(s if bias is None else s + bias)
    couplings = [u.new_full((*u.shape[:2], 0 if fused else J), even)]
    for _ in range(iterations - 1):
        keys = torch.einsum(
            "tjkd,bjd->btjk", weight, earlier if sharpness == 1 else sharpness * earlier
        )
        if fused:
            pooled = factorised_cpu.pool(x, keys, a, leaky, detach)
        else:
            pooled, c = pool(x, keys, a, leaky, detach)
            couplings.append(c)
        s = torch.einsum("btjk,tjkd->bjd", pooled, weight)
        v = squash(s if bias is None else s + bias)
        earlier = earlier + v
    return v, torch.stack(couplings)


def pool(
    x: Tensor, keys: Tensor, a: Tensor | None, leaky: bool, detach: bool
) -> tuple[Tensor, Tensor]:
    """Σ_p a[p] · c[p,j] · x[p] as [B, T, J, K], and c = softmax over j of x[p] · keys[j].

    `x` is [B, P, T, K], `keys` [B, T, J, K] and `a` [B, P, T, 1]; c is returned as [B, I, J].
    """
    # With the positions last, the softmax is vectorised and each product is a plain bmm.
    logits = keys @ x.permute(0, 2, 3, 1)
    c = F.pad(logits, (0, 0, 1, 0)).softmax(2)[:, :, 1:] if leaky else logits.softmax(2)
    c = c.detach() if detach else c
    return c @ (x if a is None else a * x).transpose(1, 2), c.movedim(3, 1).flatten(1, 2)
