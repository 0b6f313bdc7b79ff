"""A small residual encoder for signals, images and volumes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from torchcaps.nn.convolution import NormalisedConvolution
from torchcaps.nn.window import Window


class Design(NamedTuple):
    """What differs with the number of axes."""

    stem_channels: int
    growth: int  # The last blocks' width over the stem's.
    kernels: tuple[int, int]
    first_positions: int  # The most after the stem.
    last_positions: int


DESIGNS = {
    1: Design(64, 1, (9, 5), 256, 20),
    2: Design(32, 4, (3, 3), 64 * 64, 64),
    3: Design(16, 4, (3, 3), 32**3, 125),
}
_FEWEST_BLOCKS = 3


class ResidualEncoder(nn.Sequential):
    """A convolution, then blocks that halve the map until few positions remain."""

    def __init__(self, input_shape: Sequence[int], stem_channels: int, stride: int) -> None:
        dims = len(input_shape) - 1
        design, width = DESIGNS[dims], stem_channels
        window = Window.of(dims, design.kernels[0] + stride - 1, stride, "same")
        layers: list[nn.Module] = [NormalisedConvolution(input_shape[0], width, window)]
        size = window.output_size(input_shape[1:])
        while (halves := math.prod(size) > design.last_positions) or len(layers) <= _FEWEST_BLOCKS:
            wider = min(2 * width, design.growth * stem_channels)
            layers.append(_Block(width, wider, dims, halves=halves))
            width, size = wider, tuple(math.ceil(side / (1 + halves)) for side in size)
        super().__init__(*layers)
        self.width = width


class _Block(nn.Module):
    def __init__(self, width: int, wider: int, dims: int, *, halves: bool) -> None:
        super().__init__()
        first, second = (Window.of(dims, size, 1, "same") for size in DESIGNS[dims].kernels)
        self.first = NormalisedConvolution(width, wider, first)
        self.second = NormalisedConvolution(wider, wider, second)
        self.halves, self.widens = halves, wider != width

    def forward(self, x: Tensor) -> Tensor:
        x = _halved(x) if self.halves else x
        y = self.first(x)
        return self.second(y) + (y if self.widens else x)


def _halved(x: Tensor) -> Tensor:
    if x.dim() == 3:  # As a row of an image it keeps its channels last, which the kernels want.
        return F.max_pool2d(x.unsqueeze(2), (1, 2), ceil_mode=True).squeeze(2)
    return (F.max_pool2d if x.dim() == 4 else F.max_pool3d)(x, 2, ceil_mode=True)
