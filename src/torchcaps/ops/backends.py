"""The choice between an op's reference and its kernels."""

import warnings
from typing import Any, Literal

import torch
from torch import Tensor

from torchcaps._native import kernels
from torchcaps.errors import TorchcapsWarning
from torchcaps.ops import custom, gpu

Backend = Literal["auto", "reference", "cpu", "triton"]
BACKENDS = ("auto", "reference", "cpu", "triton")

_said_that_kernels_are_missing = False


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend: expected one of {', '.join(BACKENDS)}, received {backend!r}")


def accepts(name: Backend, requested: Backend, unsupported_reason: str | None) -> bool:
    """Whether back end `name` takes a call, given the reason why it cannot, if any.

    Raises:
        RuntimeError: The back end was asked for by name and objects.
    """
    if unsupported_reason is not None and requested == name:
        raise RuntimeError(f"the {name} back end cannot take this call: {unsupported_reason}")
    return unsupported_reason is None and requested in (name, "auto")


def cpu_accepts(requested: Backend, first: Tensor, *others: Tensor | None) -> bool:
    """Whether the CPU kernels take a call whose tensors have `first`'s device and dtype."""
    if requested not in ("auto", "cpu"):
        return False
    if first.device.type != "cpu":
        return accepts("cpu", requested, f"the tensors are on {first.device}")
    if first.dtype not in (torch.float32, torch.bfloat16):
        return accepts("cpu", requested, f"it computes in float32 or bfloat16, not {first.dtype}")
    if kernels.missing is not None and requested == "auto":
        _say_once_that_kernels_are_missing()
    return accepts("cpu", requested, kernels.missing or custom.unsupported_reason(first, *others))


def _say_once_that_kernels_are_missing() -> None:
    global _said_that_kernels_are_missing
    if not torch.compiler.is_compiling() and not _said_that_kernels_are_missing:
        _said_that_kernels_are_missing = True
        message = f"running on the slower PyTorch reference: {kernels.missing}"
        warnings.warn(message, TorchcapsWarning, stacklevel=2)


def describe_backends() -> dict[str, dict[str, Any]]:
    """For each back end, whether it is available and, if not, the reason."""
    cpu = {"available": kernels.missing is None, "reason": kernels.missing}
    return {
        "reference": {"available": True, "reason": None},
        "cpu": {**cpu, "instruction_set": kernels.instruction_set},
        "triton": dict(gpu.describe()),
    }
