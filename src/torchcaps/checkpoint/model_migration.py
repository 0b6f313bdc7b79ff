"""The options with which a network of format 1 stays the network that it was."""

from collections.abc import Mapping
from typing import Any


def upgraded_options(model_name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """A record's model options in the present format. Those that already are stay as they are."""
    if model_name != "capsnet":
        return dict(options)
    # CapsNet scaled up short primary capsules for every routing but its own.
    before = 0.0 if options.get("routing", "dynamic") == "dynamic" else 0.25
    return {**options, "min_length": options.get("min_length", before)}
