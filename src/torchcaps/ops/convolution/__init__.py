"""The networks' convolutions: the choice of back end."""

import torch
from torch import Tensor

from torchcaps._native import kernels
from torchcaps.ops.backends import Backend, cpu_accepts
from torchcaps.ops.convolution import cpu, reference
from torchcaps.ops.convolution.reference import Activation, Padding
from torchcaps.ops.precision import cpu_supports, product_dtype

_HAS_MATRIX_UNIT = cpu_supports("amx_tile")


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: tuple[int, ...],
    padding: Padding,
    groups: int = 1,
    activation: Activation = "none",
    *,
    backend: Backend = "auto",
) -> Tensor:
    """Convolves x [B, C, *size] with weight [C out, C / groups, *kernel], then activates.

    Volumes always run on torch's own convolution, and so does every back end but the CPU's.
    """
    x = x.to(product_dtype(x))
    fits = len(stride) <= 2 and x.numel() > 0 and cpu_accepts(backend, x, weight, bias)
    if fits and (backend == "cpu" or not _torch_is_faster(x, groups)):
        return cpu.convolve(x, weight, bias, stride, padding, groups, activation)
    weight, bias = weight.to(x.dtype), bias.to(x.dtype)
    return reference.convolve(x, weight, bias, stride, padding, groups, activation)


def _torch_is_faster(x: Tensor, groups: int) -> bool:
    """Where torch reaches hardware that the kernels do not: Intel's AMX and Arm's matrix units."""
    if kernels.instruction_set == "baseline":
        return True
    return _HAS_MATRIX_UNIT and x.dtype == torch.bfloat16 and groups == 1
