"""The precision that an op computes in."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def autocast_is_on(tensor: Tensor) -> bool:
    """Whether autocast is enabled for the tensor's device."""
    device = tensor.device.type
    return device != "meta" and torch.is_autocast_enabled(device)


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """A context in which operations on the tensor's device keep their inputs' dtype."""
    if autocast_is_on(tensor):
        return torch.autocast(tensor.device.type, enabled=False)
    return nullcontext()


def at_least_float32(tensor: Tensor) -> Tensor:
    """The tensor in at least float32, for sums that half precision would spoil."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def result_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of a result that was summed in float32: the tensor's, unless under autocast."""
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return wide if autocast_is_on(tensor) else tensor.dtype


def product_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which torch would run a convolution or matrix product of this tensor."""
    if autocast_is_on(tensor) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype


def has_fast_bfloat16(device: torch.device | str) -> bool:
    """Whether the device has bfloat16 instructions. Emulated, it is slower than float32."""
    device = torch.device(device)
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
