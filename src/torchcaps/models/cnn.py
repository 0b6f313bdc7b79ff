"""A max-pooling CNN of about the capsule networks' cost, to compare them with."""

import math
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor, nn

from torchcaps.models import adaptation
from torchcaps.models.base import Classifier
from torchcaps.models.config import Config
from torchcaps.models.output import Output
from torchcaps.models.registry import register_model
from torchcaps.nn.convolution import NormalisedConvolution
from torchcaps.nn.window import Window
from torchcaps.settings import Amount, Count

# On held-out images of MNIST and Fashion-MNIST, Muon was at least level with Adam. The values are
# not tuned for photographs.
_RECIPES = {"long": {"optimizer": "muon", "learning_rate": 4e-3, "weight_decay": 0.1}}


@dataclass(frozen=True, kw_only=True)
class CNNConfig(Config):
    """The options of `cnn`; docs/models.md describes each."""

    stem_channels: Count = 48
    stem_stride: Count | None = None
    hidden: Count = 512
    dropout: Amount = 0.25
    multi_label: bool = False

    def resolved(self) -> Self:
        stride = adaptation.stride_to_fit(self.input_shape[1:])
        return replace(self, stem_stride=self.stem_stride or stride)

    def adaptations(self) -> list[str]:
        return adaptation.stem_notes(self.stem_stride)


class DenseClassifier(Classifier):
    """Convolutions `stages`, then two fully connected layers."""

    features, _traced_layer = "the last hidden layer", "dropout"
    stages: nn.Sequential

    def _add_head(self, inputs: int, hidden: int, dropout: float, *, multi_label: bool) -> None:
        self.multi_label = multi_label
        self.dropout = nn.Dropout(dropout)
        self.hidden = nn.Linear(inputs, hidden)
        self.classes = nn.Linear(hidden, self.config.num_classes)

    def forward_features(self, images: Tensor) -> Tensor:
        return self.stages(images)

    def _classify(self, features: Tensor) -> Output:
        hidden = self.hidden(self.dropout(features.flatten(1))).relu()
        return super()._classify(self.dropout(hidden))


@register_model("cnn", title="CNN", recipes=_RECIPES)
class CNN(DenseClassifier):
    """Three stages of two 3×3 convolutions and a max-pool, then two fully connected layers."""

    def __init__(self, config: CNNConfig) -> None:
        config = config.resolved()
        super().__init__(config)
        stride = config.stem_stride or 1
        window = Window.of(config.dims, stride + 2, stride, "same")
        plain = Window.of(config.dims, 3, 1, "same")
        pool = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)[config.dims - 1]
        width, size = config.input_shape[0], window.output_size(config.input_shape[1:])
        self.stages = nn.Sequential()
        for stage in range(3):
            wider = config.stem_channels * 2**stage
            self.stages.append(NormalisedConvolution(width, wider, window))
            self.stages.append(NormalisedConvolution(wider, wider, plain))
            self.stages.append(pool(2, ceil_mode=True))
            width, window, size = wider, plain, tuple(math.ceil(side / 2) for side in size)
        inputs = width * math.prod(size)
        self._add_head(inputs, config.hidden, config.dropout, multi_label=config.multi_label)
