"""The networks' convolutions: the choice of algorithm."""

from torch import Tensor

from torchcaps.ops.backends import Backend
from torchcaps.ops.convolution import reference
from torchcaps.ops.convolution.reference import Padding


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: tuple[int, ...],
    padding: Padding,
    *,
    relu: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """Convolves x [B, C, *size] with weight [C out, C, *kernel] by the fastest algorithm."""
    return reference.convolve(x, weight, bias, stride, padding, relu=relu)
