"""AR CapsNet: Choi, Seo, Im and Kang, "Attention Routing Between Capsules" (arXiv 1907.01750)."""

import math
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor, nn

from torchcaps.models import adaptation
from torchcaps.models.base import CapsuleClassifier, CapsuleConfig
from torchcaps.models.output import Trace
from torchcaps.models.registry import register_model
from torchcaps.nn import (
    CapsuleActivation,
    ConvAttentionCapsules,
    FullAttentionCapsules,
    PrimaryCapsules,
)
from torchcaps.nn.convolution import Convolution, NormalisedConvolution
from torchcaps.nn.window import Window
from torchcaps.settings import Amount, Count, CountOrZero

MAX_CLASS_WEIGHTS = 12_000_000

_RECIPES = {
    "default": {"batch_size": 64, "learning_rate": 1e-3, "options": {"dropout": 0.1}},
    # In runs of a minute on MNIST and Fashion-MNIST, Muon beat Adam on held-out images.
    "long": {"optimizer": "muon", "learning_rate": 2.5e-3, "weight_decay": 0.1},
    # On CIFAR-10's held-out images, the larger batch costs no accuracy.
    "photos": {"learning_rate": 4e-3, "batch_size": 128, "min_steps": 300},
    # Without the paper's optional augmentation.
    "paper": {
        "epochs": 20,
        "batch_size": 100,
        "optimizer": "rmsprop",
        "beta2": 0.9,
        "schedule": "inverse-time",
        "decay_steps": 10_000,
        "min_learning_rate": 0.0,
        "halve_after_epoch": 50,
        "validation_limit": 1_000_000_000,
        "augmentation": {"shift": 0},
        "options": {"dropout": 0.5},
    },
}


@dataclass(frozen=True, kw_only=True)
class ARCapsNetConfig(CapsuleConfig):
    """The options of `ar-capsnet`; docs/models.md describes each."""

    stem_channels: Count = 64
    stem_stride: Count | None = None
    channels: Count = 8
    primary_size: Count = 16
    depth: CountOrZero = 1
    capsule_size: Count = 32
    dropout: Amount = 0.5
    decoder_hidden: tuple[Count, Count] = (512, 512)

    def resolved(self) -> Self:
        return replace(super().resolved(), stem_stride=self.stem_stride or self._smallest_stride())

    def _smallest_stride(self) -> int:
        size = self.input_shape[1:]
        stride = adaptation.stride_to_fit(size)
        for_each_position = self.channels * self.num_classes * self.capsule_size**2
        while True:
            positions = math.prod(math.ceil(side / (4 * stride)) for side in size)
            if positions <= 4 or positions * for_each_position <= MAX_CLASS_WEIGHTS:
                return stride
            stride += 1

    def _stem_notes(self) -> list[str]:
        return adaptation.stem_notes(self.stem_stride)

    def adaptations(self) -> list[str]:
        return self._stem_notes() + super().adaptations()


class AttentionClassifier(CapsuleClassifier):
    """A stem, primary capsules, and capsule layers connected by attention routing."""

    features = "the class capsule before its tanh"
    _traced_layer = "classes.activation"
    stem: nn.Sequential
    primary: PrimaryCapsules

    def _add_capsule_layers(self, config: ARCapsNetConfig, *, first_stride: int) -> None:
        """Builds all that follows the stem and the primary convolution."""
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
                M,
                K,
                M,
                D,
                stride=stride,
                dropout=config.dropout,
                residual=index > 0,
                dims=config.dims,
            )
            self.layers.append(layer)
            size, K = layer.output_size(size), D
        J = config.num_classes
        self.classes = FullAttentionCapsules(M, K, J, D, map_size=size, dropout=config.dropout)
        self._add_decoder(config, mean_error_weight=0.3)
        self.longest_capsule = math.sqrt(D)

    def forward_features(self, images: Tensor) -> Tensor:
        u = self.primary_activation(self.primary(self.stem(images)))
        for layer in self.layers:
            u = layer(u)
        return u

    def trace(self, images: Tensor, *, couplings: bool = True) -> Trace:
        out, s, recorded = super().trace(images, couplings=couplings)
        features = self.classes.activation.preactivation(s).flatten(1, -2)
        return Trace(out, features, tuple(values[0].mT for values in recorded))


@register_model("ar-capsnet", title="AR CapsNet", recipes=_RECIPES)
class ARCapsNet(AttentionClassifier):
    """The paper's network."""

    def __init__(self, config: ARCapsNetConfig) -> None:
        config = config.resolved()
        super().__init__(config)
        width, stride = config.stem_channels, config.stem_stride or 1
        first = Window.of(config.dims, stride + 2, stride, "same")
        self.stem = nn.Sequential(
            NormalisedConvolution(config.input_shape[0], width, first),
            NormalisedConvolution(width, width, Window.of(config.dims, 3, 1, "same")),
        )
        M, K = config.channels, config.primary_size
        self.primary = PrimaryCapsules(
            width, M, K, kernel_size=3, padding="same", activation="relu", dims=config.dims
        )
        self._add_capsule_layers(config, first_stride=2)
