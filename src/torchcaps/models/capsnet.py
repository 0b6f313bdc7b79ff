"""CapsNet: Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules" (arXiv 1710.09829)."""

import inspect
import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchcaps.models import adaptation
from torchcaps.models.adaptation import format_size
from torchcaps.models.base import CapsuleClassifier, CapsuleConfig
from torchcaps.models.config import Repeats
from torchcaps.models.output import Output
from torchcaps.models.registry import register_model
from torchcaps.nn import PrimaryCapsules, create_routing
from torchcaps.nn.convolution import Convolution
from torchcaps.nn.dynamic import CapsNetCapsules
from torchcaps.nn.window import Window
from torchcaps.settings import Amount, Count, CountOrZero

_FEWEST_ROWS = (4, 3, 2)  # Of primary capsules; the paper's CIFAR-10 crops give 4.
_MAX_POSITIONS = 32 * 32  # The first layer's map on the paper's largest input, 40×40.
_MAX_ROUTING_WEIGHTS = 8_000_000
_STEM_GAIN = 0.4
_MAX_ROUTING_SPREAD = 0.1  # The standard deviation in the authors' code.

_RECIPES = {
    # On MNIST and Fashion-MNIST Muon did not help, so `long` keeps AdamW too.
    "default": {
        "optimizer": "adamw",
        "weight_decay": 0.2,
        "learning_rate": 2.5e-3,
        "beta1": 0.85,
        "beta2": 0.95,
    },
    # On CIFAR-10's held-out images Muon is about two points better in runs of a few minutes. Its
    # cost for a step does not depend on the batch, and is large for these wide kernels.
    "photos": {
        "optimizer": "muon",
        "learning_rate": 3e-3,
        "weight_decay": 0.1,
        "batch_size": 256,
        "min_steps": 300,
    },
}


@dataclass(frozen=True, kw_only=True)
class CapsNetConfig(CapsuleConfig):
    """The options of `capsnet`; docs/models.md describes each."""

    chosen_from_classes: ClassVar[tuple[str, ...]] = ("absent_weight", "shared")
    mean_option: ClassVar[str | None] = "input_mean"

    crop: CountOrZero = 0
    input_mean: Amount = 0.0
    stem_channels: Count = 256
    stem_stride: Count | None = None
    stem_padding: tuple[CountOrZero, ...] | None = None
    channels: Count = 32
    primary_size: Count = 8
    routing: str = "dynamic"
    iterations: Repeats | None = None
    bias: bool = False
    leaky: bool = False
    detach: bool = False
    shared: bool | None = None
    min_length: Amount = 0.0

    @property
    def kernel(self) -> int:
        """The paper's 9; in a volume, 5×5×5 has about as many weights as 9×9."""
        return 5 if self.dims == 3 else 9

    def resolved(self) -> Self:
        stems = super().resolved()._stems()
        fitting = [stem for stem in stems if stem._routing_weights() <= _MAX_ROUTING_WEIGHTS]
        # Shared matrices forget where a part is, so they are the last resort.
        shared = not fitting if self.shared is None else self.shared
        routing = create_routing(self.routing, **self.routing_options())
        iterations = self.iterations
        if iterations is None and "iterations" in inspect.signature(type(routing)).parameters:
            iterations = getattr(routing, "iterations", None)
        stem = stems[0] if self.shared else (fitting or stems[-1:])[0]
        return replace(stem, shared=shared, iterations=iterations)

    def routing_options(self) -> dict[str, Any]:
        """Only those that are set, so that a routing which lacks one can refuse it."""
        names = ("iterations", "bias", "leaky", "detach")
        return {name: value for name in names if (value := getattr(self, name))}

    def _seen(self) -> list[int]:
        """The size that the crop leaves."""
        size = self.input_shape[1:]
        if 2 * self.crop >= min(size):
            raise ValueError(
                f"crop: {self.crop} at each edge leaves nothing of {format_size(size)}"
            )
        return [side - 2 * self.crop for side in size]

    def _stems(self) -> list[Self]:
        """The choices of stride and padding, from the finest grid of capsules to the coarsest."""
        features = [max(side - self.kernel + 1, 1) for side in self._seen()]
        stride = self.stem_stride or adaptation.stride_to_fit(features, _MAX_POSITIONS)
        stems = []
        while True:
            for fewest in _FEWEST_ROWS:
                # Zeros are added until the grid has that many rows and columns.
                least = (self.kernel + 2 * fewest - 3) * stride + max(self.kernel, stride)
                padding = self.stem_padding or adaptation.padding_to_reach(self._seen(), least)
                stems.append(replace(self, stem_stride=stride, stem_padding=padding))
            if self.stem_stride or self.stem_padding or max(stems[-1].grid()) <= _FEWEST_ROWS[-1]:
                return stems
            stride += 1

    def _routing_weights(self) -> int:
        capsules = math.prod(self.grid()) * self.channels
        return capsules * self.num_classes * self.primary_size * self.capsule_size

    def stem_window(self) -> Window:
        stride = self.stem_stride or 1
        return Window.of(self.dims, max(self.kernel, stride), stride, self.stem_padding or 0)

    def grid(self) -> tuple[int, ...]:
        """The rows and columns of primary capsules."""
        features = self.stem_window().output_size(self._seen())
        return Window.of(self.dims, self.kernel, 2, "valid").output_size(features)

    def adaptations(self) -> list[str]:
        notes = []
        if self.crop:
            notes.append(f"the network sees the middle {format_size(self._seen())} pixels")
        if self.input_mean:
            notes.append(f"{self.input_mean:g} is subtracted from every pixel")
        notes += adaptation.stem_notes(self.stem_stride, self.stem_padding)
        if self.shared:
            notes.append("the routing matrices are shared over positions")
        return notes + super().adaptations()


@register_model("capsnet", title="CapsNet", recipes=_RECIPES)
class CapsNet(CapsuleClassifier):
    """A convolution, primary capsules, and class capsules reached by routing."""

    def __init__(self, config: CapsNetConfig) -> None:
        config = config.resolved()
        super().__init__(config)
        colours, J, D = config.input_shape[0], config.num_classes, config.capsule_size
        self.stem = Convolution(colours, config.stem_channels, config.stem_window(), relu=True)
        self.primary = PrimaryCapsules(
            config.stem_channels,
            config.channels,
            config.primary_size,
            kernel_size=config.kernel,
            dims=config.dims,
        )
        sizes = math.prod(config.grid()) * config.channels, config.primary_size, J, D
        self.classes = CapsNetCapsules(
            *sizes,
            routing=config.routing,
            matrices=config.channels if config.shared else None,
            min_length=config.min_length,
            **config.routing_options(),
        )
        self._add_decoder(config)
        self._crop, self._input_mean = config.crop, config.input_mean
        self._scale_weights()

    @torch.no_grad()
    def _scale_weights(self) -> None:
        # Glorot's rule counts the stem's 256 outputs, which would leave every capsule near zero.
        nn.init.kaiming_uniform_(self.stem.weight, nonlinearity="linear").mul_(_STEM_GAIN)
        if self.classes.routing.sums_over == "inputs":
            return  # A mean of a thousand small votes would be near zero.
        # Adam's steps have one size for every weight, so large weights learn slowly. The layer's
        # own scale, which suits a stack of layers, grows with the number of classes.
        weight = self.classes.weight
        weight.mul_((_MAX_ROUTING_SPREAD / weight.square().mean().sqrt()).clamp(max=1))

    def forward_features(self, images: Tensor) -> Tensor:
        if edge := self._crop:
            images = F.pad(images, [-edge] * (2 * self.config.dims))
        if self._input_mean:
            images = images - self._input_mean
        return self.primary(self.stem(images))

    def _classify(self, features: Tensor) -> Output:
        return super()._classify(features.flatten(1, -2))
