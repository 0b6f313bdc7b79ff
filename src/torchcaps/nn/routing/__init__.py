"""Routing algorithms, one to a file. Importing a file registers its algorithm."""

from torchcaps.nn.routing import (  # noqa: F401
    class_attention,
    dynamic,
    em,
    inverted_dot,
    self_attention,
    self_routing,
)
from torchcaps.nn.routing.base import RoutingAlgorithm
from torchcaps.nn.routing.registry import create_routing, list_routings, register_routing

__all__ = ["RoutingAlgorithm", "create_routing", "list_routings", "register_routing"]
