"""What is installed, and what can run here."""

import platform
from pathlib import Path
from typing import Any

import torch

import torchcaps
from torchcaps.devices import choose_device
from torchcaps.errors import TorchcapsError
from torchcaps.inference.precision import choose_precision
from torchcaps.messages import unknown
from torchcaps.models import list_models
from torchcaps.nn import list_routings
from torchcaps.ops.backends import BACKENDS, describe_backends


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


def checked_machine(
    device: torch.device, precision: str, backend: str, world_size: int = 1
) -> dict[str, Any]:
    """What the last bits of the weights depend on. Refuses what cannot run on the device."""
    if backend not in BACKENDS:
        raise unknown("back end", backend, BACKENDS)
    if backend not in ("auto", "reference"):
        if not (state := describe_backends()[backend])["available"]:
            raise TorchcapsError(f"the {backend} back end is not available: {state['reason']}")
        if backend == "cpu" and device.type != "cpu":
            raise TorchcapsError(f"the cpu back end cannot run on {device}: add --device cpu")
    return {
        "device": device.type,
        "precision": choose_precision(precision, device),
        "backend": backend,
        "threads": torch.get_num_threads(),
        "world_size": world_size,
        "torch": str(torch.__version__),
    }


def _processor() -> str:
    details = Path("/proc/cpuinfo")
    lines = details.read_text().splitlines() if details.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()
