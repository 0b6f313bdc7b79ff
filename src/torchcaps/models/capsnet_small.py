"""A small network of CapsNet's layers, designed for time to accuracy on a CPU."""

from dataclasses import dataclass

from torch import Tensor

from torchcaps.models.base import CapsuleClassifier, CapsuleConfig
from torchcaps.models.config import Repeats
from torchcaps.models.registry import register_model
from torchcaps.models.wide_stem import WideStemConfig
from torchcaps.nn import DenseCapsules, PrimaryCapsules
from torchcaps.nn.routing.dynamic import DynamicRouting
from torchcaps.settings import Count, Positive

# The default rate suited both this network and its control on MultiMNIST's validation pairs.
RECIPES = {
    "default": {"optimizer": "muon", "learning_rate": 16e-3, "weight_decay": 0.05, "warmup": 0.1},
    "long": {"epochs": 20, "learning_rate": 8e-3, "warmup": 0.05},
}
_MEAN_ERROR_WEIGHT = 6.5  # On 36×36, ten times CapsNet's.


@dataclass(frozen=True, kw_only=True)
class CapsNetSmallConfig(WideStemConfig, CapsuleConfig):
    """The options of `capsnet-small`; docs/models.md describes each."""

    channels: Count = 8
    primary_size: Count = 8
    iterations: Repeats = 3
    sharpness: Positive = 1.0
    decoder_hidden: tuple[Count, Count] = (256, 512)


@register_model("capsnet-small", title="small CapsNet", recipes=RECIPES)
class CapsNetSmall(CapsuleClassifier):
    """Four wide convolutions, primary capsules, and class capsules by dynamic routing."""

    def __init__(self, config: CapsNetSmallConfig) -> None:
        config = config.resolved()
        super().__init__(config)
        self.stem, width, positions = config.stem()
        T, K = config.channels, config.primary_size
        self.primary = PrimaryCapsules(width, T, K, kernel_size=1, stride=1, dims=config.dims)
        J, D = config.num_classes, config.capsule_size
        routing = DynamicRouting(config.iterations, sharpness=config.sharpness)
        self.classes = DenseCapsules(positions * T, K, J, D, routing=routing, min_length=0)
        self._add_decoder(config, mean_error_weight=_MEAN_ERROR_WEIGHT)

    def forward_features(self, images: Tensor) -> Tensor:
        return self.primary(self.stem(images))
