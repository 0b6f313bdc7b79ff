"""Capsule layers.

A map of capsules is a tensor [B, *size, channels, capsule size], with 1, 2 or 3 spatial axes.
`capsules.flatten(1, -2)` makes it the list [B, I, K] that dynamic routing reads, in which capsule i
belongs to channel i mod channels.
"""

from torchcaps.nn.activation import CapsuleActivation
from torchcaps.nn.attention import ConvAttentionCapsules, FullAttentionCapsules
from torchcaps.nn.backend import set_backend
from torchcaps.nn.couplings import Couplings, record_couplings
from torchcaps.nn.decoder import MaskedDecoder
from torchcaps.nn.dense import DenseCapsules
from torchcaps.nn.dynamic import ConvDynamicCapsules, DynamicCapsules
from torchcaps.nn.head import CapsuleHead
from torchcaps.nn.local import ConvCapsules
from torchcaps.nn.primary import PrimaryCapsules
from torchcaps.nn.routing import RoutingAlgorithm, create_routing, list_routings, register_routing

__all__ = [
    "CapsuleActivation",
    "CapsuleHead",
    "ConvAttentionCapsules",
    "ConvCapsules",
    "ConvDynamicCapsules",
    "Couplings",
    "DenseCapsules",
    "DynamicCapsules",
    "FullAttentionCapsules",
    "MaskedDecoder",
    "PrimaryCapsules",
    "RoutingAlgorithm",
    "create_routing",
    "list_routings",
    "record_couplings",
    "register_routing",
    "set_backend",
]
