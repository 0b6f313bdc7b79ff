"""The floating-point type that a model's products run in."""

from contextlib import AbstractContextManager, nullcontext

import torch

from torchcaps.errors import TorchcapsError
from torchcaps.ops.precision import has_fast_bfloat16

_SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def choose_precision(precision: str, device: torch.device) -> str:
    """The named type; for "auto", the fastest that is safe on the device."""
    if precision == "auto":
        if has_fast_bfloat16(device):
            return "bfloat16"
        return "float16" if device.type == "cuda" else "float32"
    name = _SHORT_NAMES.get(precision, precision)
    if name not in _SHORT_NAMES.values():
        raise TorchcapsError(
            f"precision: expected auto, float32, bfloat16 or float16, received {precision!r}"
        )
    return name


def computing_in(precision: str, device: torch.device) -> AbstractContextManager[object]:
    """Mixed precision; the weights stay in float32."""
    if precision == "float32":
        return nullcontext()
    return torch.autocast(device.type, getattr(torch, precision))
