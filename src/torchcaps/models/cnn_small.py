"""The control for `capsnet-small`: the same encoder under two fully connected layers."""

from dataclasses import dataclass

from torchcaps.models.capsnet_small import RECIPES
from torchcaps.models.cnn import DenseClassifier
from torchcaps.models.registry import register_model
from torchcaps.models.wide_stem import WideStemConfig
from torchcaps.settings import Amount, Count


@dataclass(frozen=True, kw_only=True)
class CNNSmallConfig(WideStemConfig):
    """The options of `cnn-small`; docs/models.md describes each."""

    hidden: Count = 256
    dropout: Amount = 0.1
    multi_label: bool = False


@register_model("cnn-small", title="small CNN", recipes=RECIPES)
class CNNSmall(DenseClassifier):
    """Four wide convolutions, then two fully connected layers."""

    def __init__(self, config: CNNSmallConfig) -> None:
        config = config.resolved()
        super().__init__(config)
        self.stages, width, positions = config.stem()
        inputs = width * positions
        self._add_head(inputs, config.hidden, config.dropout, multi_label=config.multi_label)
