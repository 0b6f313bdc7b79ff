"""The convolutions that the small networks start with.

After the first, they are unpadded and of stride 1: the shape that the spectral form computes most
cheaply.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import nn

from torchcaps.models import adaptation
from torchcaps.models.config import Config
from torchcaps.nn.convolution import NormalisedConvolution
from torchcaps.nn.window import Window
from torchcaps.settings import Count, CountOrZero

_KERNEL = 5
_LAYERS, _FIRST_MAP = 4, 16  # Of `WideStemConfig`; they leave at least 4 rows and columns.


def largest_stride(size: Sequence[int], rows: int) -> int:
    """The largest first stride that leaves about that many positions along each axis."""
    return max(1, int(math.prod(size) ** (1 / len(size))) // rows)


def padding_for(size: Sequence[int], stride: int, rows: int) -> tuple[int, ...]:
    """The blank margin with which the first map has at least that many along each axis."""
    return adaptation.padding_to_reach(size, (rows - 1) * stride + 1)


def wide_stem(
    colours: int, width: int, stride: int, padding: Sequence[int], layers: int
) -> nn.Sequential:
    """Convolutions with batch norm and ReLU, of `width` channels, twice as many, and so on."""
    first = Window.of(len(padding), 2 * stride + 1, stride, [stride + n for n in padding])
    wide = Window.of(len(padding), _KERNEL, 1, "valid")
    return nn.Sequential(
        NormalisedConvolution(colours, width, first),
        *(NormalisedConvolution(n * width, (n + 1) * width, wide) for n in range(1, layers)),
    )


@dataclass(frozen=True, kw_only=True)
class WideStemConfig(Config):
    """The encoder's options in `capsnet-small` and its control; docs/models.md describes each."""

    stem_channels: Count = 32
    stem_stride: Count | None = None
    stem_padding: tuple[CountOrZero, ...] | None = None

    def resolved(self) -> Self:
        size = self.input_shape[1:]
        # Sides of 28 are padded for a stride of 2, which costs a sixth of stride 1.
        stride = self.stem_stride or largest_stride(size, _FIRST_MAP - 2)
        padding = self.stem_padding or padding_for(size, stride, _FIRST_MAP)
        return replace(super().resolved(), stem_stride=stride, stem_padding=padding)

    def adaptations(self) -> list[str]:
        notes = adaptation.stem_notes(self.stem_stride, self.stem_padding, usual_stride=2)
        return notes + super().adaptations()

    def stem(self) -> tuple[nn.Sequential, int, int]:
        """The encoder, with the channels and the number of positions that it leaves."""
        assert self.stem_stride is not None and self.stem_padding is not None
        colours, *size = self.input_shape
        stem = wide_stem(colours, self.stem_channels, self.stem_stride, self.stem_padding, _LAYERS)
        for layer in stem.modules():
            if isinstance(layer, NormalisedConvolution):
                size = list(layer.convolution.window.output_size(size))
        return stem, _LAYERS * self.stem_channels, math.prod(size)
