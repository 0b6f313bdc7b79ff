"""A small network of AR CapsNet's layers, designed for time to accuracy on a CPU."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

from torch import nn

from torchcaps.models import adaptation
from torchcaps.models.ar_capsnet import MAX_CLASS_WEIGHTS, ARCapsNetConfig, AttentionClassifier
from torchcaps.nn import PrimaryCapsules
from torchcaps.nn.convolution import NormalisedConvolution
from torchcaps.nn.window import Window

_FIRST_MAP = 14  # The least rows and columns after the first convolution; what MNIST gives.
_ROWS_LOST = 10  # To the unpadded convolutions after it.


@dataclass(frozen=True, kw_only=True)
class ARCapsNetSmallConfig(ARCapsNetConfig):
    """The options of `ar-capsnet-small`; docs/models.md describes each."""

    stem_channels: int = 32
    stem_padding: tuple[int, int] | None = field(default=None, metadata={"minimum": 0})
    channels: int = 4
    depth: int = field(default=0, metadata={"minimum": 0})
    capsule_size: int = 16
    dropout: float = 0.1
    decoder_hidden: tuple[int, int] = (128, 256)

    def resolved(self) -> Self:
        config = super().resolved()
        reach = (_FIRST_MAP - 1) * (config.stem_stride or 1) + 1
        high, wide = (max(0, math.ceil((reach - side) / 2)) for side in self.input_shape[1:])
        return replace(config, stem_padding=self.stem_padding or (high, wide))

    def _smallest_stride(self) -> int:
        size = self.input_shape[1:]
        stride = max(1, math.isqrt(math.prod(size)) // _FIRST_MAP)
        for_each_position = self.channels * self.num_classes * self.capsule_size**2
        while True:
            rows = [max(math.ceil(side / stride), _FIRST_MAP) for side in size]
            weights = for_each_position * math.prod(count - _ROWS_LOST for count in rows)
            if max(rows) == _FIRST_MAP or weights <= MAX_CLASS_WEIGHTS:
                return stride
            stride += 1

    def adaptations(self) -> list[str]:
        notes = adaptation.stem_notes(self.stem_stride, self.stem_padding, usual_stride=2)
        size = self.reconstruction_size if self.decoder else None
        return notes + adaptation.shared_notes(self.input_shape, size, self.absent_weight)


class ARCapsNetSmall(AttentionClassifier):
    """Three wide convolutions, primary capsules, and class capsules by attention routing.

    After the first, the convolutions are unpadded and of stride 1: the shape that the spectral
    form computes most cheaply.
    """

    name = "ar-capsnet-small"

    def __init__(self, config: ARCapsNetSmallConfig) -> None:
        config = config.resolved()
        super().__init__(config)
        assert config.stem_stride is not None and config.stem_padding is not None
        width, stride = config.stem_channels, config.stem_stride
        first = Window.of(2, 2 * stride + 1, stride, [stride + n for n in config.stem_padding])
        wide = Window.of(2, 5, 1, "valid")
        self.stem = nn.Sequential(
            NormalisedConvolution(config.input_shape[0], width, first),
            NormalisedConvolution(width, 2 * width, wide),
            NormalisedConvolution(2 * width, 3 * width, wide),
        )
        self.primary = PrimaryCapsules(
            3 * width,
            config.channels,
            config.primary_size,
            kernel_size=3,
            stride=1,
            activation="relu",
        )
        self._add_capsule_layers(config, first_stride=1)
