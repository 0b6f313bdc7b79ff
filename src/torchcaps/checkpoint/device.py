"""The device that a model is put on."""

import torch

from torchcaps.errors import TorchcapsError


def choose_device(device: str | torch.device) -> torch.device:
    """The named device if this machine has it; for "auto", the accelerator, else the CPU."""
    if str(device) == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device == "auto":
        return accelerator or torch.device("cpu")
    count = torch.accelerator.device_count() if accelerator else 0
    present = ["cpu", *(f"{accelerator}:{index}" for index in range(count))]
    try:
        chosen = torch.device(device)
        if chosen.type == "cpu" or f"{chosen.type}:{chosen.index or 0}" in present:
            return chosen
    except (RuntimeError, TypeError):
        pass
    raise TorchcapsError(
        f"the device {str(device)!r} is not available: this machine has {', '.join(present)}"
    )
