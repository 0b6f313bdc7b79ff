"""The parts of an attention capsule layer as the paper writes them."""

import torch
from torch import Tensor

from torchcaps.ops.convolution.reference import Padding, convolve


def transform(
    u: Tensor, weight: Tensor, bias: Tensor, stride: tuple[int, ...], padding: Padding
) -> Tensor:
    """A convolution for each pair (m, n): u [B, *size, M, K] to votes [B, *size', N, M, D]."""
    M, N, D = bias.shape
    maps = u.flatten(-2).movedim(-1, 1)
    votes = convolve(maps, weight.flatten(0, 2), bias.flatten(), stride, padding, groups=M)
    return votes.movedim(1, -1).unflatten(-1, (M, N, D)).transpose(-3, -2)


def affine(s: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """weight[n] · s[n] + bias[n] for capsules s [..., N, D]."""
    return torch.einsum("...nd,ned->...ne", s, weight) + bias
