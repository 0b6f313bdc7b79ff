"""Choosing a device, and copying to it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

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


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on the device. On CUDA, pinning it saves waiting for the queue to empty.

    On MPS the copy has to block, or it may read a tensor that has been freed.
    """
    if device.type == "cuda" and tensor.is_cpu:
        if 0 in tensor.stride():  # Pinning copies into the same strides, which must not overlap.
            tensor = tensor.contiguous()
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def fork_rng(device: torch.device) -> AbstractContextManager[None]:
    """A context after which the caller's random state is as it was."""
    if device.type in ("cpu", "meta"):
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)


@contextmanager
def deterministic_convolutions() -> Iterator[None]:
    """Keeps cuDNN to algorithms that repeat exactly, unless the caller has it time them all."""
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic
    cudnn.deterministic = before or not cudnn.benchmark
    try:
        yield
    finally:
        cudnn.deterministic = before


@contextmanager
def host_by_default() -> Iterator[None]:
    """Sets aside a caller's `torch.set_default_device`: data and seeds are handled on the CPU."""
    # The context slows every torch call a little, so it is entered only when it is needed.
    with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
        yield
