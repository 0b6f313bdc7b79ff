"""AR CapsNet: Choi, Seo, Im and Kang, "Attention Routing Between Capsules" (arXiv 1907.01750)."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

from torch import Tensor, nn

from torchcaps.models import adaptation
from torchcaps.models.base import CapsuleClassifier
from torchcaps.models.config import Config
from torchcaps.models.output import Trace
from torchcaps.nn import (
    CapsuleActivation,
    ConvAttentionCapsules,
    FullAttentionCapsules,
    MaskedDecoder,
    PrimaryCapsules,
)
from torchcaps.nn.convolution import Convolution, NormalisedConvolution
from torchcaps.nn.window import Window

_MAX_POSITIONS = 40 * 40  # The paper's largest input.
MAX_CLASS_WEIGHTS = 12_000_000


@dataclass(frozen=True, kw_only=True)
class ARCapsNetConfig(Config):
    """The options of `ar-capsnet`; docs/models.md describes each."""

    stem_channels: int = 64
    stem_stride: int | None = None
    channels: int = 8
    primary_size: int = 16
    depth: int = field(default=1, metadata={"minimum": 0})
    capsule_size: int = 32
    dropout: float = 0.5
    decoder: bool = True
    decoder_hidden: tuple[int, int] = (512, 512)
    reconstruction_size: tuple[int, int] | None = None
    absent_weight: float | None = None

    def resolved(self) -> Self:
        return replace(
            self,
            stem_stride=self.stem_stride or self._smallest_stride(),
            reconstruction_size=self.reconstruction_size
            or adaptation.reconstruction_size(self.input_shape),
            absent_weight=adaptation.absent_weight(self.num_classes)
            if self.absent_weight is None
            else self.absent_weight,
        )

    def _smallest_stride(self) -> int:
        size = self.input_shape[1:]
        stride = math.ceil(math.sqrt(math.prod(size) / _MAX_POSITIONS))
        for_each_position = self.channels * self.num_classes * self.capsule_size**2
        while True:
            positions = math.prod(math.ceil(side / (4 * stride)) for side in size)
            if positions <= 4 or positions * for_each_position <= MAX_CLASS_WEIGHTS:
                return stride
            stride += 1

    def adaptations(self) -> list[str]:
        notes = adaptation.stem_notes(self.stem_stride)
        size = self.reconstruction_size if self.decoder else None
        return notes + adaptation.shared_notes(self.input_shape, size, self.absent_weight)


class AttentionClassifier(CapsuleClassifier):
    """A stem, primary capsules, and capsule layers connected by attention routing."""

    stem: nn.Sequential
    primary: PrimaryCapsules

    def _add_capsule_layers(self, config: ARCapsNetConfig, *, first_stride: int) -> None:
        """Builds all that follows the stem and the primary convolution."""
        assert config.reconstruction_size is not None and config.absent_weight is not None
        M, K, D = config.channels, config.primary_size, config.capsule_size
        self.primary_activation = CapsuleActivation(M, K)
        size: tuple[int, ...] = config.input_shape[1:]
        for module in self.modules():
            if isinstance(module, Convolution):
                size = module.window.output_size(size)
        self.layers = nn.ModuleList()
        for index in range(config.depth):
            stride = 1 if index else first_stride
            layer = ConvAttentionCapsules(
                M, K, M, D, stride=stride, dropout=config.dropout, residual=index > 0
            )
            self.layers.append(layer)
            size, K = layer.output_size(size), D
        J = config.num_classes
        self.classes = FullAttentionCapsules(M, K, J, D, map_size=size, dropout=config.dropout)
        picture = (config.input_shape[0], *config.reconstruction_size)
        self.decoder = (
            MaskedDecoder(J, D, picture, hidden=config.decoder_hidden) if config.decoder else None
        )
        self._reconstruction_weight = 0.3 / math.prod(picture)
        self._absent_weight = config.absent_weight

    def _primary_capsules(self, images: Tensor) -> Tensor:
        return self.primary_activation(self.primary(self.stem(images)))

    def _encode(self, images: Tensor) -> Tensor:
        u = self._primary_capsules(images)
        for layer in self.layers:
            u = layer(u)
        return self.classes(u)

    def _score(self, capsules: Tensor) -> Tensor:
        return super()._score(capsules) / math.sqrt(capsules.shape[2])

    def trace(self, images: Tensor) -> Trace:
        self._check(images)
        u, couplings = self._primary_capsules(images), []
        for layer in self.layers:
            u, c = layer(u, return_couplings=True)
            couplings.append(c)
        last = self.classes._trace(u)
        output = self._output(last.capsules.flatten(1, -2))
        return Trace(output, last.preactivation.flatten(1, -2), (*couplings, last.couplings))


class ARCapsNet(AttentionClassifier):
    """The paper's network."""

    name = "ar-capsnet"

    def __init__(self, config: ARCapsNetConfig) -> None:
        config = config.resolved()
        super().__init__(config)
        width, stride = config.stem_channels, config.stem_stride or 1
        first = Window.of(2, stride + 2, stride, "same")
        self.stem = nn.Sequential(
            NormalisedConvolution(config.input_shape[0], width, first),
            NormalisedConvolution(width, width, Window.of(2, 3, 1, "same")),
        )
        M, K = config.channels, config.primary_size
        self.primary = PrimaryCapsules(
            width, M, K, kernel_size=3, padding="same", activation="relu"
        )
        self._add_capsule_layers(config, first_stride=2)
