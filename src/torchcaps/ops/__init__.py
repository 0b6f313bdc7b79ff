"""Functions on tensors.

Shape letters, here and everywhere: B batch; I input and J output capsules; M input and N output
capsule channels; K input and D output capsule size; C, H, W an image's channels, height and width.
"""

from torchcaps.ops.attention import attention_routing
from torchcaps.ops.dynamic import dynamic_routing
from torchcaps.ops.em import em_routing
from torchcaps.ops.gated import self_routing
from torchcaps.ops.inverted_dot import inverted_dot_routing
from torchcaps.ops.margin import margin_loss
from torchcaps.ops.self_attention import self_attention_routing
from torchcaps.ops.spread import spread_loss
from torchcaps.ops.squashing.reference import squash

__all__ = [
    "attention_routing",
    "dynamic_routing",
    "em_routing",
    "inverted_dot_routing",
    "margin_loss",
    "self_attention_routing",
    "self_routing",
    "spread_loss",
    "squash",
]
