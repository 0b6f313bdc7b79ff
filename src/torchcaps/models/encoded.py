"""What `capsule-head` and its control share: the encoder, and a measure of familiarity."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from torchcaps.models import adaptation
from torchcaps.models.backbone import Backbone, describe_backbone, input_size
from torchcaps.models.base import Classifier
from torchcaps.models.config import Config
from torchcaps.models.familiarity import Familiarity, summarise
from torchcaps.models.output import Output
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
        pretrained, config = config.backbone_description is None, config.resolved()
        super().__init__(config)
        self.decoder = None
        self.encoder: Backbone | ResidualEncoder
        if config.backbone_description and config.backbone_size:
            self.encoder = Backbone(
                config.backbone_description,
                config.backbone_size,
                config.unfreeze,
                pretrained=pretrained,
            )
        else:
            assert config.stem_channels and config.stem_stride
            self.encoder = ResidualEncoder(
                config.input_shape, config.stem_channels, config.stem_stride
            )
        self._encoder_rate = config.backbone_rate if config.backbone else 1.0
        self._takes_features = False
        self.dropout = nn.Dropout(config.dropout or 0.0)
        self.familiarity = Familiarity(self.encoder.width, config.num_classes)

    def _classify(self, features: Tensor) -> Output:
        raise NotImplementedError

    def forward(
        self, images: Tensor, labels: Tensor | None = None, *, objects: Tensor | None = None
    ) -> Output:
        if not self._takes_features:
            self._check(images)
        features = images if self._takes_features else self.encoder(images)
        out = self._classify(self.dropout(features))
        return out if self.training else out._replace(familiarity=self.familiarity(features))

    def _rates(self) -> dict[nn.Parameter, float]:
        return dict.fromkeys(self.encoder.parameters(), self._encoder_rate)

    def _renamed(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        if isinstance(self.encoder, Backbone):
            return self.encoder.renamed(weights, "encoder.network.")
        return weights

    def _frozen_encoder(self) -> nn.Module | None:
        return None if any(p.requires_grad for p in self.encoder.parameters()) else self.encoder

    @contextmanager
    def _taking_features(self) -> Iterator[None]:
        self._takes_features = True
        try:
            yield
        finally:
            self._takes_features = False

    def _fit_familiarity(self, batches: Iterator[tuple[Tensor, Tensor]]) -> bool:
        device, summaries, labels = self.familiarity.whitening.device, [], []
        for images, some in batches:
            features = images if self._takes_features else self.encoder(images.to(device))
            summaries.append(summarise(features))
            labels.append(some)
        self.familiarity.fit(torch.cat(summaries), torch.cat(labels))
        return True

    def _head(self) -> tuple[str, ...]:
        return ("classes", "familiarity")
