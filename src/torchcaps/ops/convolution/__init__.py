"""The networks' convolutions: the choice of back end."""

from torch import Tensor

from torchcaps._native import kernels
from torchcaps.ops.backends import Backend, cpu_accepts
from torchcaps.ops.convolution import cpu, reference
from torchcaps.ops.convolution.reference import Activation, Padding
from torchcaps.ops.precision import product_dtype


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
    # Beside the baseline build, torch reaches more of the hardware, such as Arm's matrix units.
    if fits and (backend == "cpu" or kernels.instruction_set != "baseline"):
        return cpu.convolve(x, weight, bias, stride, padding, groups, activation)
    weight, bias = weight.to(x.dtype), bias.to(x.dtype)
    return reference.convolve(x, weight, bias, stride, padding, groups, activation)
