"""A max-pooling CNN of about the capsule networks' cost, to compare them with."""

import math
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor, nn

from torchcaps.models import adaptation
from torchcaps.models.base import Classifier
from torchcaps.models.config import Config
from torchcaps.models.output import Output, Trace
from torchcaps.nn.convolution import NormalisedConvolution
from torchcaps.nn.window import Window
from torchcaps.ops.precision import result_dtype

_MAX_POSITIONS = 40 * 40  # As in the capsule networks.


@dataclass(frozen=True, kw_only=True)
class CNNConfig(Config):
    """The options of `cnn`; docs/models.md describes each."""

    stem_channels: int = 48
    stem_stride: int | None = None
    hidden: int = 512
    dropout: float = 0.25
    multi_label: bool = False

    def resolved(self) -> Self:
        stride = math.ceil(math.sqrt(math.prod(self.input_shape[1:]) / _MAX_POSITIONS))
        return replace(self, stem_stride=self.stem_stride or stride)

    def adaptations(self) -> list[str]:
        return adaptation.stem_notes(self.stem_stride)


class CNN(Classifier):
    """Three stages of two 3×3 convolutions and a max-pool, then two fully connected layers."""

    name = "cnn"

    def __init__(self, config: CNNConfig) -> None:
        config = config.resolved()
        super().__init__(config)
        self.decoder = None
        self.multi_label = config.multi_label
        stride = config.stem_stride or 1
        window, plain = Window.of(2, stride + 2, stride, "same"), Window.of(2, 3, 1, "same")
        width, size = config.input_shape[0], window.output_size(config.input_shape[1:])
        self.stages = nn.Sequential()
        for stage in range(3):
            wider = config.stem_channels * 2**stage
            self.stages.append(NormalisedConvolution(width, wider, window))
            self.stages.append(NormalisedConvolution(wider, wider, plain))
            self.stages.append(nn.MaxPool2d(2, ceil_mode=True))
            width, window, size = wider, plain, tuple(math.ceil(side / 2) for side in size)
        self.dropout = nn.Dropout(config.dropout)
        self.hidden = nn.Linear(width * math.prod(size), config.hidden)
        self.classes = nn.Linear(config.hidden, config.num_classes)

    def forward(
        self, images: Tensor, labels: Tensor | None = None, *, objects: Tensor | None = None
    ) -> Output:
        return self.trace(images).output

    def trace(self, images: Tensor) -> Trace:
        self._check(images)
        features = self.hidden(self.dropout(self.stages(images).flatten(1))).relu()
        logits = self.classes(self.dropout(features))
        logits = logits.to(result_dtype(logits))
        scores = logits.sigmoid() if self.multi_label else logits.softmax(1)
        return Trace(Output(scores, logits=logits), features, ())
