"""Efficient-CapsNet: Mazzia, Salvetti and Chiaberge (arXiv 2101.12491)."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchcaps.models import adaptation
from torchcaps.models.base import CapsuleClassifier, CapsuleConfig
from torchcaps.models.registry import register_model
from torchcaps.nn import DenseCapsules
from torchcaps.nn.convolution import Convolution
from torchcaps.nn.routing.base import truncated_normal_
from torchcaps.nn.routing.self_attention import _TRUNCATED_STD
from torchcaps.nn.window import Window
from torchcaps.ops.normalisation import batch_norm
from torchcaps.ops.precision import result_dtype
from torchcaps.settings import Count, CountOrZero, Share

_KERNELS = (5, 3, 3, 3)
_MNIST_STRIDES, _MULTIMNIST_SIZE = (1, 1, 1, 2), (36, 36)
_FEWEST_ROWS = 3  # Of the last map.

_RECIPES = {
    # The paper's momentum of batch norm needs thousands of steps to forget its start.
    "default": {"batch_size": 64, "learning_rate": 3e-3, "options": {"momentum": 0.1}},
    "digits": {
        "optimizer": "muon",
        "batch_size": 128,
        "learning_rate": 6e-3,
        "weight_decay": 0.06,
        "warmup": 0.05,
        "augmentation": {"rotation": 12, "scale": 0.12, "shear": 0.15, "elastic": 1.5, "fade": 0.5},
        # Six times the paper's: the decoder draws better, and held-out digits are read as well.
        "loss": {"reconstruction_weight": 0.003},
    },
    # The rate falls by 3% in each epoch of MNIST. Shifts stand in for the authors' augmentation.
    "paper": {
        "epochs": 150,
        "batch_size": 16,
        "learning_rate": 5e-4,
        "epsilon": 1e-7,
        "decay_rate": 0.97,
        "decay_steps": 3750,
        "min_learning_rate": 5e-5,
    },
}


@dataclass(frozen=True, kw_only=True)
class EfficientCapsNetConfig(CapsuleConfig):
    """The options of `efficient-capsnet`; docs/models.md describes each."""

    stem_channels: Count = 32
    strides: tuple[Count, Count, Count, Count] | None = None
    stem_padding: tuple[CountOrZero, ...] | None = None
    channels: Count = 16
    primary_size: Count = 8
    momentum: Share = 0.01
    routing: str = "self-attention"

    def resolved(self) -> Self:
        size = self.input_shape[1:]
        is_small = math.prod(size) <= 32 * 32 and max(size) <= 64
        larger = (adaptation.stride_to_fit(size), 1, 2, 2)  # As on MultiMNIST.
        config = replace(
            super().resolved(), strides=self.strides or (_MNIST_STRIDES if is_small else larger)
        )
        least = _FEWEST_ROWS
        for window in reversed(config.windows()):
            least = (least - 1) * window.stride[0] + window.kernel[0]
        padding = self.stem_padding or adaptation.padding_to_reach(size, least)
        return replace(config, stem_padding=padding)

    def windows(self) -> list[Window]:
        paddings = (self.stem_padding or 0, 0, 0, 0)
        layers = zip(_KERNELS, self.strides or _MNIST_STRIDES, paddings, strict=True)
        return [
            Window.of(self.dims, max(kernel, step), step, zeros) for kernel, step, zeros in layers
        ]

    def depthwise_kernel(self) -> tuple[int, ...]:
        """The whole last map; on MultiMNIST, the paper's 5×5 corner of it."""
        size = self.input_shape[1:]
        for window in self.windows():
            size = window.output_size(size)
        return (5, 5) if (self.input_shape[1:], size) == (_MULTIMNIST_SIZE, (6, 6)) else size

    def adaptations(self) -> list[str]:
        stride = self.strides[0] if self.strides else 1
        return adaptation.stem_notes(stride, self.stem_padding) + super().adaptations()


@register_model("efficient-capsnet", title="Efficient-CapsNet", recipes=_RECIPES)
class EfficientCapsNet(CapsuleClassifier):
    """Four convolutions, a depthwise one that leaves a few capsules, and self-attention routing."""

    def __init__(self, config: EfficientCapsNetConfig) -> None:
        config = config.resolved()
        super().__init__(config)
        I, K, C = config.channels, config.primary_size, config.stem_channels
        widths = (config.input_shape[0], C, 2 * C, 2 * C, I * K)
        norm = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[config.dims - 1]
        self.convolutions, self.norms = nn.ModuleList(), nn.ModuleList()
        for index, window in enumerate(config.windows()):
            self.convolutions.append(
                Convolution(widths[index], widths[index + 1], window, relu=True)
            )
            self.norms.append(norm(widths[index + 1], eps=1e-3, momentum=config.momentum))
        self.primary = _Depthwise(I * K, config.depthwise_kernel())
        self.classes = DenseCapsules(
            I, K, config.num_classes, config.capsule_size, routing=config.routing, min_length=0
        )
        self._capsules = I, K
        self._add_decoder(config, mean_error_weight=0.392)
        self._initialise()

    def _initialise(self) -> None:
        """He normal, but Glorot normal in the decoder's last layer."""
        decoding: list[Any] = list(self.decoder.layers) if self.decoder else []
        for layer in [*self.convolutions, *decoding]:
            fan_out, fan_in = layer.weight.flatten(1).shape
            fan = fan_in + fan_out if layer in decoding[-1:] else fan_in
            truncated_normal_(layer.weight, math.sqrt(2 / fan) / _TRUNCATED_STD)

    def forward_features(self, images: Tensor) -> Tensor:
        x = images
        convolution: Any
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            x = batch_norm(convolution(x), norm, relu=False, backend=convolution.backend)
        return self.classes.routing.primary(self.primary(x).unflatten(1, self._capsules))


class _Depthwise(nn.Module):
    """A depthwise convolution at the map's first position: [B, C, *size] to [B, C]."""

    def __init__(self, channels: int, kernel: tuple[int, ...]) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(channels, 1, *kernel)))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        x = x[tuple(map(slice, (None, None, *self.weight.shape[2:])))].to(result_dtype(x))
        # With the channels last, as the convolutions leave them, nothing is transposed.
        products = x.movedim(1, -1) * self.weight[:, 0].movedim(0, -1).contiguous()
        return products.flatten(1, -2).sum(1) + self.bias
