"""`info`: what is installed, and what can run here."""

import platform
from pathlib import Path
from typing import Any

import torch

import torchcaps
from torchcaps.devices import choose_device
from torchcaps.inference.precision import choose_precision
from torchcaps.models import list_models
from torchcaps.nn import list_routings
from torchcaps.ops.backends import describe_backends


def info() -> dict[str, Any]:
    """Versions, the device and precision that "auto" takes, the models, routings and back ends.

    Each back end has `available` and, if it is missing, a `reason`; "cpu" also has its
    `instruction_set`.

    Examples:
        >>> info()["backends"]["reference"]["available"]
        True
    """
    device = choose_device("auto")
    return {
        "torchcaps": torchcaps.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "processor": _processor(),
        "threads": torch.get_num_threads(),
        "device": str(device),
        "precision": choose_precision("auto", device),
        "models": list_models(),
        "routings": list_routings(),
        "backends": describe_backends(),
    }


def _processor() -> str:
    details = Path("/proc/cpuinfo")
    lines = details.read_text().splitlines() if details.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()
