"""What `capsule-head` and its control share: the encoder, and a measure of familiarity."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from torchcaps.models import adaptation
from torchcaps.models.backbone import (
    Backbone,
    UnfitSizeError,
    describe_backbone,
    input_size,
    native_size,
)
from torchcaps.models.base import Classifier
from torchcaps.models.config import Config
from torchcaps.models.familiarity import Familiarity
from torchcaps.models.residual import DESIGNS, ResidualEncoder
from torchcaps.settings import Count, CountOrZero, Positive, ShareBelowOne

RECIPES = {
    "default": {"optimizer": "muon", "learning_rate": 4e-3, "weight_decay": 0.1, "warmup": 0.1},
    "backbone": {"optimizer": "adamw", "learning_rate": 3e-3},
}
# Heavy dropout made both heads name more of two objects in one frame, at no cost in accuracy.
_BACKBONE_DROPOUT = 0.6


@dataclass(frozen=True, kw_only=True)
class EncodedConfig(Config):
    """The options of the encoder; docs/models.md describes each."""

    replaces_download: ClassVar[tuple[str, ...]] = ("backbone_description",)

    backbone: str | None = None
    unfreeze: CountOrZero = 0
    backbone_rate: Positive = 0.02
    backbone_size: tuple[Count, Count] | None = None
    backbone_description: dict[str, Any] | None = None
    stem_channels: Count | None = None
    stem_stride: Count | None = None
    dropout: ShareBelowOne | None = None

    def resolved(self) -> Self:
        size, design = self.input_shape[1:], DESIGNS[self.dims]
        others = (
            ("stem_channels", "stem_stride") if self.backbone else ("unfreeze", "backbone_size")
        )
        if given := [name for name in others if getattr(self, name)]:
            raise ValueError(
                f"{given[0]} cannot apply with{'' if self.backbone else 'out'} a backbone"
            )
        if not self.backbone:
            return replace(
                self,
                stem_channels=self.stem_channels or design.stem_channels,
                stem_stride=self.stem_stride
                or adaptation.stride_to_fit(size, design.first_positions),
                dropout=self.dropout or 0.0,
            )
        if self.dims != 2 or self.input_shape[0] not in (1, 3):
            shape = adaptation.format_size(self.input_shape)
            raise ValueError(f"a backbone takes grey or RGB images, not inputs of {shape}")
        description = self.backbone_description or describe_backbone(self.backbone)
        if description.get("name") != self.backbone:
            raise ValueError(f"its weights are those of the backbone {description.get('name')}")
        return replace(
            self,
            backbone_description=description,
            backbone_size=self.backbone_size or input_size(size, description),  # type: ignore[arg-type]
            dropout=_BACKBONE_DROPOUT if self.dropout is None else self.dropout,
        )

    def adaptations(self) -> list[str]:
        if self.backbone_size is None:
            return adaptation.stem_notes(self.stem_stride)
        if self.backbone_size == self.input_shape[1:]:
            return []
        return [f"the backbone sees the images at {adaptation.format_size(self.backbone_size)}"]


class EncodedClassifier(Classifier):
    """An encoder, and a head `classes` that a subclass adds."""

    evidence_layer = "encoder"

    def __init__(self, config: EncodedConfig) -> None:
        given, config = config, config.resolved()
        super().__init__(config)
        self.encoder: Backbone | ResidualEncoder
        if (description := config.backbone_description) and config.backbone_size:
            pretrained = given.backbone_description is None
            build = partial(Backbone, description, unfreeze=config.unfreeze, pretrained=pretrained)
            try:
                self.encoder = build(config.backbone_size)
            except UnfitSizeError:
                if given.backbone_size:
                    raise
                # Its windows or position embeddings need the size that it learned on.
                self.config = replace(config, backbone_size=native_size(description))
                self.encoder = build(native_size(description))
        else:
            assert config.stem_channels and config.stem_stride
            self.encoder = ResidualEncoder(
                config.input_shape, config.stem_channels, config.stem_stride
            )
        self._encoder_rate = config.backbone_rate if config.backbone else 1.0
        self.dropout = nn.Dropout(config.dropout or 0.0)
        self.familiarity = Familiarity(self.encoder.width, config.num_classes)

    def forward_features(self, images: Tensor) -> Tensor:
        return self.encoder(images)

    def layer_rates(self) -> dict[str, float]:
        return {"encoder": self._encoder_rate}

    def feature_sources(self) -> tuple[dict[str, Tensor], object]:
        """Those of the encoder alone, so that every head finds the same features in the cache."""
        if isinstance(self.encoder, Backbone):
            return self.encoder.state_dict(), self.encoder.settings()
        return super().feature_sources()
