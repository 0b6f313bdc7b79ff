"""A small network of AR CapsNet's layers, designed for time to accuracy on a CPU."""

import math
from dataclasses import dataclass, replace
from typing import Self

from torchcaps.models import adaptation
from torchcaps.models.ar_capsnet import MAX_CLASS_WEIGHTS, ARCapsNetConfig, AttentionClassifier
from torchcaps.models.registry import register_model
from torchcaps.models.wide_stem import largest_stride, padding_for, wide_stem
from torchcaps.nn import PrimaryCapsules
from torchcaps.settings import Amount, Count, CountOrZero

_FIRST_MAP = 14  # The least rows and columns after the first convolution; what MNIST gives.
_ROWS_LOST = 10  # To the unpadded convolutions after it.

_RECIPES = {
    # Muon is more accurate than AdamW in runs of two to six epochs on MNIST.
    "default": {"optimizer": "muon", "learning_rate": 8e-3, "weight_decay": 0.03, "warmup": 0.1},
    "long": {"epochs": 20, "learning_rate": 6e-3, "weight_decay": 0.06, "warmup": 0.05},
    "digits": {
        "augmentation": {"rotation": 12, "scale": 0.12, "shear": 0.15, "elastic": 1.5, "fade": 0.5}
    },
}


@dataclass(frozen=True, kw_only=True)
class ARCapsNetSmallConfig(ARCapsNetConfig):
    """The options of `ar-capsnet-small`; docs/models.md describes each."""

    stem_channels: Count = 32
    stem_padding: tuple[CountOrZero, ...] | None = None
    channels: Count = 4
    depth: CountOrZero = 0
    capsule_size: Count = 16
    dropout: Amount = 0.1
    decoder_hidden: tuple[Count, Count] = (128, 256)

    def resolved(self) -> Self:
        config = super().resolved()
        padding = padding_for(self.input_shape[1:], config.stem_stride or 1, _FIRST_MAP)
        return replace(config, stem_padding=self.stem_padding or padding)

    def _smallest_stride(self) -> int:
        size = self.input_shape[1:]
        stride = largest_stride(size, _FIRST_MAP)
        for_each_position = self.channels * self.num_classes * self.capsule_size**2
        while True:
            rows = [max(math.ceil(side / stride), _FIRST_MAP) for side in size]
            weights = for_each_position * math.prod(count - _ROWS_LOST for count in rows)
            if max(rows) == _FIRST_MAP or weights <= MAX_CLASS_WEIGHTS:
                return stride
            stride += 1

    def _stem_notes(self) -> list[str]:
        return adaptation.stem_notes(self.stem_stride, self.stem_padding, usual_stride=2)


@register_model("ar-capsnet-small", title="small AR CapsNet", recipes=_RECIPES)
class ARCapsNetSmall(AttentionClassifier):
    """Three wide convolutions, primary capsules, and class capsules by attention routing."""

    def __init__(self, config: ARCapsNetSmallConfig) -> None:
        config = config.resolved()
        super().__init__(config)
        assert config.stem_stride is not None and config.stem_padding is not None
        colours, width = config.input_shape[0], config.stem_channels
        self.stem = wide_stem(colours, width, config.stem_stride, config.stem_padding, layers=3)
        self.primary = PrimaryCapsules(
            3 * width,
            config.channels,
            config.primary_size,
            kernel_size=3,
            stride=1,
            activation="relu",
            dims=config.dims,
        )
        self._add_capsule_layers(config, first_stride=1)
