"""The options with which a network of format 1 stays the network that it was."""

from collections.abc import Mapping
from typing import Any


def upgraded_options(model_name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """A record's model options in the present format. Those that already are stay as they are."""
    if model_name == "capsnet" and options.get("routing", "dynamic") != "dynamic":
        # CapsNet scaled up short primary capsules for every routing but its own.
        return {**options, "min_length": options.get("min_length", 0.25)}
    return dict(options)
