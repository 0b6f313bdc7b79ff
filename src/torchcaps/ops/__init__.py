"""Functions on tensors.

Shape letters, here and everywhere: B batch; I input and J output capsules; M input and N output
capsule channels; K input and D output capsule size; C, H, W an image's channels, height and width.
"""

from torchcaps.ops.attention import attention_routing
from torchcaps.ops.dynamic import dynamic_routing
from torchcaps.ops.margin import margin_loss
from torchcaps.ops.squashing.reference import squash

__all__ = ["attention_routing", "dynamic_routing", "margin_loss", "squash"]
