"""Dynamic routing as sums over votes, for inputs that share few matrices."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchcaps.ops.squashing.reference import squash
from torchcaps.ops.vote_sums.cpu import Sums


def route(
    u: Tensor,
    weight: Tensor,
    activation: Tensor | None,
    bias: Tensor | None,
    iterations: int,
    leaky: bool,
    detach: bool,
    sharpness: float,
) -> tuple[Tensor, Tensor]:
    """As the factorised form, which without shared matrices is slower than computing the votes."""
    sums, logits = Sums(u, weight), u.new_zeros(*u.shape[:2], weight.shape[1])
    couplings = []
    for iteration in range(iterations):
        c = F.pad(logits, (1, 0)).softmax(2)[:, :, 1:] if leaky else logits.softmax(2)
        couplings.append(c.detach() if detach else c)
        s = sums.weighted(couplings[-1] if activation is None else activation * couplings[-1])
        v = squash(s if bias is None else s + bias)
        if iteration < iterations - 1:
            logits = logits.add(sums.agreement(v), alpha=sharpness)
    return v, torch.stack(couplings)
