"""The non-linearity of CapsNet, as the paper writes it."""

import torch
from torch import Tensor

from torchcaps.ops.checks import check_floating
from torchcaps.ops.precision import at_least_float32


def squash(s: Tensor, dim: int = -1) -> Tensor:
    """Shrinks each vector to a length below 1 and keeps its direction.

        squash(s) = s · |s| / (1 + |s|²)

    Values and gradients are finite at zero, and for long vectors in half precision.

    Args:
        s: Vectors along `dim`.
        dim: The axis that holds a capsule's elements.

    Examples:
        >>> squash(torch.tensor([3.0, 4.0]))
        tensor([0.5769, 0.7692])
    """
    check_floating("s", s)
    wide = at_least_float32(s)
    length = torch.linalg.vector_norm(wide, dim=dim, keepdim=True)
    return (wide * (length / (1 + length * length))).to(s.dtype)
