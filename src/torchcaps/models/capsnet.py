"""CapsNet: Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules" (arXiv 1710.09829)."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor, nn

from torchcaps.models import adaptation
from torchcaps.models.base import CapsuleClassifier
from torchcaps.models.config import Config
from torchcaps.models.output import Trace
from torchcaps.nn import DynamicCapsules, MaskedDecoder, PrimaryCapsules
from torchcaps.nn.convolution import Convolution
from torchcaps.nn.window import Window

_KERNEL = 9
_FEWEST_ROWS = (4, 3, 2)  # Of primary capsules; the paper's CIFAR-10 crops give 4.
_MAX_POSITIONS = 32 * 32  # The first layer's map on the paper's largest input, 40×40.
_MAX_ROUTING_WEIGHTS = 8_000_000
_STEM_GAIN = 0.4
_MAX_ROUTING_SPREAD = 0.1  # The standard deviation in the authors' code.


@dataclass(frozen=True, kw_only=True)
class CapsNetConfig(Config):
    """The options of `capsnet`; docs/models.md describes each."""

    crop: int = field(default=0, metadata={"minimum": 0})
    input_mean: float = 0.0
    stem_channels: int = 256
    stem_stride: int | None = None
    stem_padding: tuple[int, int] | None = field(default=None, metadata={"minimum": 0})
    channels: int = 32
    primary_size: int = 8
    capsule_size: int = 16
    iterations: int = 3
    bias: bool = False
    leaky: bool = False
    detach: bool = False
    shared: bool | None = None
    decoder: bool = True
    decoder_hidden: tuple[int, int] = (512, 1024)
    reconstruction_size: tuple[int, int] | None = None
    absent_weight: float | None = None

    def resolved(self) -> Self:
        stems = self._stems()
        fitting = [stem for stem in stems if stem._routing_weights() <= _MAX_ROUTING_WEIGHTS]
        # Shared matrices forget where a part is, so they are the last resort.
        shared = not fitting if self.shared is None else self.shared
        return replace(
            stems[0] if self.shared else (fitting or stems[-1:])[0],
            shared=shared,
            reconstruction_size=self.reconstruction_size
            or adaptation.reconstruction_size(self.input_shape),
            absent_weight=adaptation.absent_weight(self.num_classes)
            if self.absent_weight is None
            else self.absent_weight,
        )

    def _seen(self) -> list[int]:
        """The height and width that the crop leaves."""
        height, width = self.input_shape[1:]
        if 2 * self.crop >= min(height, width):
            raise ValueError(f"crop: {self.crop} at each edge leaves nothing of {height}×{width}")
        return [height - 2 * self.crop, width - 2 * self.crop]

    def _stems(self) -> list[Self]:
        """The choices of stride and padding, from the finest grid of capsules to the coarsest."""
        positions = math.prod(max(side - _KERNEL + 1, 1) for side in self._seen())
        stride = self.stem_stride or math.ceil(math.sqrt(positions / _MAX_POSITIONS))
        stems = []
        while True:
            for fewest in _FEWEST_ROWS:
                # Zeros are added until the grid has that many rows and columns.
                least = (_KERNEL + 2 * fewest - 3) * stride + max(_KERNEL, stride)
                high, wide = (max(0, math.ceil((least - n) / 2)) for n in self._seen())
                padding = self.stem_padding or (high, wide)
                stems.append(replace(self, stem_stride=stride, stem_padding=padding))
            if self.stem_stride or self.stem_padding or max(stems[-1].grid()) <= _FEWEST_ROWS[-1]:
                return stems
            stride += 1

    def _routing_weights(self) -> int:
        capsules = math.prod(self.grid()) * self.channels
        return capsules * self.num_classes * self.primary_size * self.capsule_size

    def stem_window(self) -> Window:
        stride = self.stem_stride or 1
        return Window.of(2, max(_KERNEL, stride), stride, self.stem_padding or 0)

    def grid(self) -> tuple[int, ...]:
        """The rows and columns of primary capsules."""
        features = self.stem_window().output_size(self._seen())
        return Window.of(2, _KERNEL, 2, "valid").output_size(features)

    def adaptations(self) -> list[str]:
        notes = []
        if self.crop:
            notes.append("the network sees the middle {}×{} pixels".format(*self._seen()))
        if self.input_mean:
            notes.append(f"{self.input_mean:g} is subtracted from every pixel")
        notes += adaptation.stem_notes(self.stem_stride, self.stem_padding)
        if self.shared:
            notes.append("the routing matrices are shared over positions")
        size = self.reconstruction_size if self.decoder else None
        return notes + adaptation.shared_notes(self.input_shape, size, self.absent_weight)


class CapsNet(CapsuleClassifier):
    """A convolution, primary capsules, and class capsules reached by dynamic routing."""

    name = "capsnet"

    def __init__(self, config: CapsNetConfig) -> None:
        config = config.resolved()
        super().__init__(config)
        assert config.reconstruction_size is not None and config.absent_weight is not None
        colours, J, D = config.input_shape[0], config.num_classes, config.capsule_size
        self.stem = Convolution(colours, config.stem_channels, config.stem_window(), relu=True)
        self.primary = PrimaryCapsules(config.stem_channels, config.channels, config.primary_size)
        self.classes = DynamicCapsules(
            math.prod(config.grid()) * config.channels,
            config.primary_size,
            J,
            D,
            matrices=config.channels if config.shared else None,
            iterations=config.iterations,
            bias=config.bias,
            leaky=config.leaky,
            detach=config.detach,
        )
        picture = (colours, *config.reconstruction_size)
        self.decoder = (
            MaskedDecoder(J, D, picture, hidden=config.decoder_hidden) if config.decoder else None
        )
        self._crop, self._input_mean = config.crop, config.input_mean
        self._reconstruction_weight = 0.0005
        self._absent_weight = config.absent_weight
        self._scale_weights()

    @torch.no_grad()
    def _scale_weights(self) -> None:
        # Glorot's rule counts the stem's 256 outputs, which would leave every capsule near zero.
        nn.init.kaiming_uniform_(self.stem.weight, nonlinearity="linear").mul_(_STEM_GAIN)
        # Adam's steps have one size for every weight, so large weights learn slowly. The layer's
        # own scale, which suits a stack of layers, grows with the number of classes.
        weight = self.classes.weight
        weight.mul_((_MAX_ROUTING_SPREAD / weight.square().mean().sqrt()).clamp(max=1))

    def _primary(self, images: Tensor) -> Tensor:
        if edge := self._crop:
            images = images[..., edge:-edge, edge:-edge]
        if self._input_mean:
            images = images - self._input_mean
        return self.primary(self.stem(images))

    def _encode(self, images: Tensor) -> Tensor:
        return self.classes(self._primary(images).flatten(1, -2))

    def trace(self, images: Tensor) -> Trace:
        self._check(images)
        primary = self._primary(images)
        capsules, couplings = self.classes(primary.flatten(1, -2), return_couplings=True)
        return Trace(
            self._output(capsules), capsules, (couplings.unflatten(2, primary.shape[1:4]),)
        )
