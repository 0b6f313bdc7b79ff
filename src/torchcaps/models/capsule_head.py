"""Class capsules on a pretrained backbone, or on a small residual encoder."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from torch import Tensor

from torchcaps.models import adaptation
from torchcaps.models.config import Repeats
from torchcaps.models.encoded import RECIPES, EncodedClassifier, EncodedConfig
from torchcaps.models.output import Output
from torchcaps.models.registry import register_model
from torchcaps.nn import CapsuleHead
from torchcaps.settings import Amount, Count


@dataclass(frozen=True, kw_only=True)
class CapsuleHeadConfig(EncodedConfig):
    """The options of `capsule-head`; docs/models.md describes each."""

    chosen_from_classes: ClassVar[tuple[str, ...]] = ("absent_weight",)

    routing: str = "class-attention"
    iterations: Repeats | None = None
    channels: Count = 8
    primary_size: Count = 32
    capsule_size: Count = 16
    absent_weight: Amount | None = None

    def resolved(self) -> Self:
        # Quieter absent classes leave room for a second object's weak score.
        usual = adaptation.absent_weight(self.num_classes) * (4 if self.backbone else 1)
        weight = usual if self.absent_weight is None else self.absent_weight
        return replace(super().resolved(), absent_weight=weight)


@register_model("capsule-head", title="capsule head", recipes=RECIPES)
class CapsuleHeadClassifier(EncodedClassifier):
    """An encoder, primary capsules at each of its positions, and class capsules by any routing."""

    config: CapsuleHeadConfig
    default_for = ("backbone", "signals", "volumes")
    features = "the class capsule"

    def __init__(self, config: CapsuleHeadConfig) -> None:
        super().__init__(config)
        self.classes = CapsuleHead(
            self.encoder.width,
            config.num_classes,
            routing=config.routing,
            iterations=config.iterations,
            channels=config.channels,
            primary_size=config.primary_size,
            capsule_size=config.capsule_size,
            channels_last=False,
        )
        self.capsule_size, self._absent_weight = config.capsule_size, self.config.absent_weight

    def _classify(self, features: Tensor) -> Output:
        return super()._classify(self.dropout(features))

    def layer_rates(self) -> dict[str, float]:
        return super().layer_rates() | {"classes.weight": self.classes.routing._head_scale}
