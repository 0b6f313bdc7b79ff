"""The network that draws an image from class capsules."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from torchcaps.ops.checks import check_alike, check_counts, check_shape
from torchcaps.ops.labels import to_multi_hot
from torchcaps.ops.precision import at_least_float32, result_dtype


class MaskedDecoder(nn.Module):
    """Zeroes the capsules of absent classes, and decodes the rest with fully connected layers.

    Args:
        capsules: J.
        capsule_size: D.
        output_shape: The shape of one picture, such as (C, H, W).
        hidden: The widths of the ReLU layers before the sigmoid.
        sigmoid: False leaves it out, for values that are not in 0..1, such as a signal's.

    Examples:
        >>> decoder = MaskedDecoder(10, 16, (1, 28, 28))
        >>> decoder(torch.rand(2, 10, 16), torch.tensor([3, 7])).shape
        torch.Size([2, 1, 28, 28])
    """

    def __init__(
        self,
        capsules: int,
        capsule_size: int,
        output_shape: Sequence[int],
        *,
        hidden: Sequence[int] = (512, 1024),
        sigmoid: bool = True,
    ) -> None:
        super().__init__()
        check_counts(capsules=capsules, capsule_size=capsule_size)
        for size in (*output_shape, *hidden):
            check_counts(**{"each of output_shape and hidden": size})
        self.input_shape, self.output_shape = (capsules, capsule_size), tuple(output_shape)
        self.sigmoid = sigmoid
        widths = (capsules * capsule_size, *hidden, math.prod(output_shape))
        linears = [nn.Linear(*pair) for pair in pairwise(widths)]
        for linear in linears:
            nn.init.xavier_uniform_(linear.weight)
            nn.init.zeros_(linear.bias)
        self.layers = nn.ModuleList(linears)

    def forward(self, capsules: Tensor, classes: Tensor | None = None) -> Tensor:
        """Pictures in 0..1 from capsules [B, J, D].

        `classes` is indices [B] or multi-hot [B, J]; without it, the longest capsule is decoded.
        """
        check_alike("capsules", capsules, next(self.parameters()))
        check_shape("capsules", capsules, ("B", *self.input_shape))
        if classes is None:
            classes = torch.linalg.vector_norm(at_least_float32(capsules), dim=2).argmax(1)
        x = (capsules * to_multi_hot("classes", classes, capsules[:, :, 0]).unsqueeze(2)).flatten(1)
        *hidden, last = self.layers
        for layer in hidden:
            x = layer(x).relu()
        x = last(x)
        x = x.to(result_dtype(x))
        return (x.sigmoid() if self.sigmoid else x).unflatten(1, self.output_shape)
