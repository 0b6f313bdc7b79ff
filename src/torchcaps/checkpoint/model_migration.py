"""The options with which a network of format 1 stays the network that it was."""

from typing import Any


def upgraded_options(model: str, options: dict[str, Any]) -> dict[str, Any]:
    """CapsNet scaled up short primary capsules for every routing but its own."""
    if model == "capsnet" and options.get("routing", "dynamic") != "dynamic":
        return options | {"min_length": 0.25}
    return options
