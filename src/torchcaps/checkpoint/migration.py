"""Brings records of format 1 into today's form as they are read. No other file knows that format.

The folder is left as it is, until its training is resumed or its comparison continued.
"""

import math
from dataclasses import replace
from typing import Any

from torchcaps.models.config import FORMER

_BUILT_IN = (
    *("capsnet", "ar-capsnet", "efficient-capsnet", "cnn"),
    *("capsnet-small", "ar-capsnet-small", "cnn-small", "capsule-head", "pooled-head"),
)
# The keys that recipes gained during or after format 1, with the values that trained as before.
_RECIPE = {
    "minutes": None,
    "scale_rate": True,
    "centre": False,
    "validation_from": 0,
    "patience": None,
    "length_factor": 0,
    "batch_norm": "running",
    "small_sample_correction": False,
}
_AUGMENTATION = dict.fromkeys(["elastic", "shift_share", "gain", "noise", "fade"], 0.0)


def upgraded_run(record: dict[str, Any]) -> dict[str, Any]:
    """The content of `run.json`, with null for what the run did not record."""
    if record["format_version"] > 1:
        return record
    name, options = record["model"]["name"], record["model"]["options"]
    return record | {
        "format_version": 2,
        "model": {"name": name, "options": upgraded_options(name, options)},
        "task": "classify",
        "familiarity_threshold": record.get("familiarity_threshold"),
        "training": record["training"] and _training(record["training"]),
    }


def upgraded_comparison(record: dict[str, Any]) -> dict[str, Any]:
    """The content of `comparison.json`, whose entries are the same in both formats."""
    return record | {"format_version": 2}


def upgraded_estimator(state: dict[str, Any]) -> dict[str, Any]:
    """What a pickle of `CapsNetClassifier` holds."""
    if (run := state.get("_run")) is None or "_peaks" in state:
        return state
    run = replace(run, options=upgraded_options(run.model, run.options))
    return state | {"_run": run, "_peaks": (0.0, math.inf)}  # No scale of inputs is refused.


def upgraded_options(model: str, options: dict[str, Any]) -> dict[str, Any]:
    """Those with which a network of format 1 stays the network that it was."""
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


def _training(training: dict[str, Any]) -> dict[str, Any]:
    recipe = _RECIPE | training["recipe"]
    recipe["augmentation"] = _AUGMENTATION | recipe["augmentation"]
    return training | {"recipe": recipe, "data": _data(training["data"])}


def _data(stored: dict[str, Any]) -> dict[str, Any]:
    data = dict.fromkeys(["test", "fold", "centred"]) | stored
    data["avoids_seen"] = False
    if "location" not in data:  # The first release, which also knew no groups.
        unknown = dict.fromkeys(["location", "options", "checksums", "files"])
        return data | unknown | {"grouping": "none"}
    if data["options"]:  # The command line stored these flags as false when they were not given.
        unset = [("group_folders", False), ("skip_damaged", False)]
        data["options"] = dict(pair for pair in data["options"].items() if pair not in unset)
    return data | {"grouping": "named"}
