"""Dynamic routing as the paper writes it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchcaps.ops.squashing.reference import squash
from torchcaps.ops.votes import compute_votes


def route(
    u: Tensor, weight: Tensor, bias: Tensor | None, iterations: int, leaky: bool, detach: bool
) -> tuple[Tensor, Tensor]:
    """Returns the outputs [B, J, D] and the couplings [iterations, B, I, J]."""
    votes = compute_votes(u, weight)
    logits = votes.new_zeros(votes.shape[:3])
    couplings = []
    for iteration in range(iterations):
        c = F.pad(logits, (1, 0)).softmax(2)[:, :, 1:] if leaky else logits.softmax(2)
        c = c.detach() if detach else c
        couplings.append(c)
        s = (c.unsqueeze(3) * votes).sum(1)
        v = squash(s if bias is None else s + bias)
        if iteration < iterations - 1:
            logits = logits + (votes * v.unsqueeze(1)).sum(3)
    return v, torch.stack(couplings)
