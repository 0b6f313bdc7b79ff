"""Convolutions over 1, 2 or 3 axes, by torch's own direct form."""

from collections.abc import Sequence
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

# For each spatial axis, the zeros added before and after it.
Padding = tuple[tuple[int, int], ...]
Activation = Literal["none", "relu", "tanh"]


def same_padding(sizes: Sequence[int], kernel: Sequence[int], stride: Sequence[int]) -> Padding:
    """TensorFlow's SAME: the output is ceil(size / stride), and an odd zero goes to the end."""
    totals = [
        max((-(-size // step) - 1) * step + width - size, 0)
        for size, width, step in zip(sizes, kernel, stride, strict=True)
    ]
    return tuple((total // 2, total - total // 2) for total in totals)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: tuple[int, ...],
    padding: Padding,
    groups: int = 1,
    activation: Activation = "none",
) -> Tensor:
    """Convolves x [B, C, *size] with weight [C out, C / groups, *kernel]."""
    both_ends = tuple(min(pair) for pair in padding)
    if any(before != after for before, after in padding):
        x = F.pad(x, [amount - min(pair) for pair in reversed(padding) for amount in pair])
    direct = (F.conv1d, F.conv2d, F.conv3d)[len(stride) - 1]
    y = direct(x, weight, bias, stride, both_ends, 1, groups)
    return y.relu() if activation == "relu" else y.tanh() if activation == "tanh" else y
