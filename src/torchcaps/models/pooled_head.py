"""The control for `capsule-head`: the same encoder, attention pooling and a linear layer."""

from dataclasses import dataclass

from torch import Tensor, nn

from torchcaps.models.encoded import RECIPES, EncodedClassifier, EncodedConfig
from torchcaps.models.output import Output
from torchcaps.models.registry import register_model
from torchcaps.settings import Count


@dataclass(frozen=True, kw_only=True)
class PooledHeadConfig(EncodedConfig):
    """The options of `pooled-head`; docs/models.md describes each."""

    heads: Count = 8
    head_size: Count = 32
    multi_label: bool = False


@register_model("pooled-head", title="pooled head", recipes=RECIPES)
class PooledHead(EncodedClassifier):
    """Each head averages a projection of the features, with its own softmax over the positions.

    The projection ends in a tanh, as the primary capsules of class attention do.
    """

    features, _traced_layer = "the pooled features", "classes"

    def __init__(self, config: PooledHeadConfig) -> None:
        super().__init__(config)
        self.multi_label = config.multi_label
        self.attention = nn.Linear(self.encoder.width, config.heads, bias=False)
        self.values = nn.Linear(self.encoder.width, config.heads * config.head_size)
        self.classes = nn.Linear(config.heads * config.head_size, config.num_classes)

    def _classify(self, features: Tensor) -> Output:
        x = self.dropout(features).flatten(2).mT
        x = x * (x.float().square().mean((1, 2), keepdim=True) + 1e-12).rsqrt().to(x.dtype)
        shares = self.attention(x).softmax(1)
        values = self.values(x).tanh().unflatten(2, (shares.shape[2], -1))
        return super()._classify((shares.unsqueeze(3) * values).sum(1).flatten(1))
