"""The only door to the C++. A tensor passes as a pointer once it is what the kernel expects."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchcaps._native.library import kernels

_HUGE_BYTES = 4 << 20


class Buffer(NamedTuple):
    """A tensor, or None for a null pointer, with the shape and dtype that the kernel assumes."""

    tensor: Tensor | None
    shape: Sequence[int]
    dtype: torch.dtype = torch.float32


def call(name: str, *arguments: Buffer | list[int] | int | float) -> None:
    """Runs a kernel. Whole numbers pass as int64, floats as double, a list as an int64 array."""
    if kernels.library is None:
        raise RuntimeError(kernels.missing)
    converted = [_convert(value, name, n) for n, value in enumerate(arguments)]
    if getattr(kernels.library, name)(*converted):
        raise MemoryError(f"{name} ran out of memory; try a smaller batch")


def _convert(value: Buffer | list[int] | int | float, kernel: str, place: int) -> object:
    if isinstance(value, Buffer):
        return ctypes.c_void_p(_address(f"{kernel}, argument {place}", value))
    if isinstance(value, list):
        return (ctypes.c_int64 * len(value))(*value)
    return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int64(value)


def _address(name: str, buffer: Buffer) -> int | None:
    tensor, shape, dtype = buffer
    if tensor is None:
        return None
    if dtype not in (torch.float32, torch.bfloat16):
        raise TypeError(f"{name}: expected float32 or bfloat16, received {dtype}")
    found = tensor.shape, tensor.dtype, tensor.is_cpu, tensor.is_contiguous()
    if found != (tuple(shape), dtype, True, True):
        raise ValueError(
            f"{name}: expected a contiguous {dtype} tensor {list(shape)} on the CPU, received "
            f"{tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
        )
    if tensor.nbytes and tensor.untyped_storage().nbytes() < tensor.nbytes:
        raise ValueError(f"{name}: the tensor's memory has been released")
    return tensor.data_ptr()


def new(like: Tensor, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """An uninitialised tensor for a kernel to write. While tracing, `like` makes it a fake one."""
    tensor = like.new_empty(shape, dtype=dtype)
    if type(tensor) is Tensor and tensor.is_cpu and tensor.nbytes >= _HUGE_BYTES:
        call("advise_huge_pages", tensor.data_ptr(), tensor.nbytes)
    return tensor
