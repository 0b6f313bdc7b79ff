"""The precision that an op computes in."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

# CDNA, and RDNA from its third generation.
_AMD_WITH_BFLOAT16 = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")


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
    if device.type != "cuda":
        return device.type == "cpu" and cpu_supports("avx512_bf16")
    if torch.version.hip is None:
        return torch.cuda.get_device_capability(device) >= (8, 0)
    # AMD's numbers name an architecture and have no such order: gfx1030 lacks what gfx90a has.
    architecture = torch.cuda.get_device_properties(device).gcnArchName
    return architecture.startswith(_AMD_WITH_BFLOAT16)


def cpu_supports(feature: str) -> bool:
    """Whether the processor has "amx_tile" or "avx512_bf16"; False where torch does not tell."""
    ask = getattr(torch.cpu, f"_is_{feature}_supported", None)  # Private, so it may go.
    return ask is not None and bool(ask())
