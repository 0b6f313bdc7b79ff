"""The floating-point type that a model's products run in."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from torchcaps.errors import TorchcapsError
from torchcaps.ops.precision import has_fast_bfloat16

_SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
# The GTX 16 series and its kin report the capability of an RTX 20, but have no tensor cores.
_TURING_WITHOUT_TENSOR_CORES = re.compile(r"GTX|MX ?\d|\bT\d{3}")


def choose_precision(precision: str, device: torch.device) -> str:
    """The named type; for "auto", the fastest that is safe on the device."""
    if precision == "auto":
        if has_fast_bfloat16(device):
            return "bfloat16"
        return "float16" if _has_tensor_cores(device) else "float32"
    name = _SHORT_NAMES.get(precision, precision)
    if name not in _SHORT_NAMES.values():
        raise TorchcapsError(
            f"precision: expected auto, float32, bfloat16 or float16, received {precision!r}"
        )
    return name


def _has_tensor_cores(device: torch.device) -> bool:
    """Without them, float16 is reported to be slower than float32, and to give NaN."""
    if (
        device.type != "cuda"
        or torch.version.hip
        or torch.cuda.get_device_capability(device) < (7, 0)
    ):
        return False
    return not _TURING_WITHOUT_TENSOR_CORES.search(torch.cuda.get_device_name(device))


@contextmanager
def computing_in(precision: str, device: torch.device) -> Iterator[None]:
    """For a forward pass: mixed precision, or true float32. The weights stay in float32."""
    with ExitStack() as stack:
        stack.enter_context(without_tf32(precision))
        if precision != "float32":
            stack.enter_context(torch.autocast(device.type, getattr(torch, precision)))
        elif torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, torch.float16, enabled=False))
        yield


@contextmanager
def without_tf32(precision: str) -> Iterator[None]:
    """For "float32", keeps all 24 bits in convolutions and products. It may span a backward pass.

    By default CUDA rounds a convolution's inputs to 11.
    """
    backends: Any = torch.backends
    flags = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    with ExitStack() as restore:
        if precision == "float32":
            for each in flags:
                restore.callback(setattr, each, "fp32_precision", each.fp32_precision)
            # torch also has older switches, and reading one raises once it disagrees with these.
            with suppress(RuntimeError):
                restore.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
                backends.cudnn.allow_tf32 = False
            with suppress(RuntimeError):
                before = torch.get_float32_matmul_precision()
                restore.callback(torch.set_float32_matmul_precision, before)
                torch.set_float32_matmul_precision("highest")
            for each in flags:
                each.fp32_precision = "ieee"
        yield
