"""When the Triton kernels may run. Triton itself is imported only by a call that needs it."""

from importlib.util import find_spec
from typing import TypedDict

import torch

_OLDEST_CAPABILITY = (8, 0)


class Description(TypedDict):
    available: bool
    reason: str | None


def describe() -> Description:
    """Whether the Triton back end can run on this machine's GPU, and if not, why."""
    reason = _missing_triton() or _missing_gpu()
    return {"available": reason is None, "reason": reason}


def _missing_triton() -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed: pip install 'torchcaps[triton]' (Linux only)"
    return None


def _missing_gpu() -> str | None:
    if torch.version.cuda is None:
        return "this build of torch has no CUDA support"
    if not torch.cuda.is_available():
        return "torch finds no NVIDIA GPU"
    return None
