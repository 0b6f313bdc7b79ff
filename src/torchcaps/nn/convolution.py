"""The ordinary convolution layers under the capsules."""

import torch
from torch import Tensor, nn

from torchcaps.nn.backend import BackendLayer
from torchcaps.nn.window import Window
from torchcaps.ops.backends import Backend
from torchcaps.ops.checks import check_alike, check_counts, check_shape
from torchcaps.ops.convolution import convolve
from torchcaps.ops.convolution.reference import Activation
from torchcaps.ops.normalisation import batch_norm


class Convolution(BackendLayer):
    """A convolution with a bias and an optional ReLU, on the fastest algorithm for its shape."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: Window,
        *,
        relu: bool,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(backend)
        check_counts(in_channels=in_channels, out_channels=out_channels)
        self.window, self.relu = window, relu
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, *window.kernel))
        self.bias = nn.Parameter(torch.empty(out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        check_alike("input", x, self.weight)
        check_shape("input", x, ("B", self.weight.shape[1], *self.window.axes))
        stride, padding = self.window.stride, self.window.padding(x.shape[2:])
        activation: Activation = "relu" if self.relu else "none"
        return convolve(
            x, self.weight, self.bias, stride, padding, 1, activation, backend=self.backend
        )

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]}, {self.weight.shape[0]}, {self.window}, relu={self.relu}"


class NormalisedConvolution(BackendLayer):
    """Convolution, batch norm and ReLU, over as many axes as the window has."""

    def __init__(self, in_channels: int, out_channels: int, window: Window) -> None:
        super().__init__("auto")
        self.convolution = Convolution(in_channels, out_channels, window, relu=False)
        norm = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[len(window.kernel) - 1]
        self.norm = norm(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return batch_norm(self.convolution(x), self.norm, relu=True, backend=self.backend)
