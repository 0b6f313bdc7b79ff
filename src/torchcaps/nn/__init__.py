"""Capsule layers.

A map of capsules is a tensor [B, *size, channels, capsule size], with 1, 2 or 3 spatial axes.
`capsules.flatten(1, -2)` makes it the list [B, I, K] that dynamic routing reads, in which capsule i
belongs to channel i mod channels.
"""

from torchcaps.nn.activation import CapsuleActivation
from torchcaps.nn.attention import ConvAttentionCapsules, FullAttentionCapsules
from torchcaps.nn.backend import set_backend
from torchcaps.nn.decoder import MaskedDecoder
from torchcaps.nn.dynamic import DynamicCapsules
from torchcaps.nn.head import CapsuleHead
from torchcaps.nn.local import ConvDynamicCapsules
from torchcaps.nn.primary import PrimaryCapsules

__all__ = [
    "CapsuleActivation",
    "CapsuleHead",
    "ConvAttentionCapsules",
    "ConvDynamicCapsules",
    "DynamicCapsules",
    "FullAttentionCapsules",
    "MaskedDecoder",
    "PrimaryCapsules",
    "set_backend",
]
