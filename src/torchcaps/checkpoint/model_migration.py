"""The options with which a network of format 1 stays the network that it was."""

from typing import Any

from torchcaps.models.config import FORMER

_BUILT_IN = (
    *("capsnet", "ar-capsnet", "efficient-capsnet", "cnn"),
    *("capsnet-small", "ar-capsnet-small", "cnn-small", "capsule-head", "pooled-head"),
)


def upgraded_options(model: str, options: dict[str, Any]) -> dict[str, Any]:
    routing = options.get("routing", "dynamic")
    if model not in _BUILT_IN:
        return options | {FORMER: True}
    if model == "capsnet" and routing != "dynamic":  # It scaled up short primary capsules.
        return options | {"min_length": 0.25}
    if model == "capsule-head" and routing in ("em", "self-routing"):
        options = options | {FORMER: True}
    if description := options.get("backbone_description"):  # Tokens were sought on one grid only.
        options = options | {"backbone_description": description | {"strides": [32]}}
    return options
