"""Attention routing as the paper writes it."""

import torch
from torch import Tensor


def route(votes: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the sums [..., N, D] and the couplings [..., N, M]."""
    logits = torch.einsum("...npd,nmpd->...nm", votes, weight)
    couplings = logits.softmax(-1)
    return (couplings.unsqueeze(-1) * votes).sum(-2), couplings
