"""The non-linearity of AR CapsNet."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from torchcaps.nn.backend import BackendLayer
from torchcaps.ops.backends import Backend
from torchcaps.ops.checks import check_alike, check_counts, check_shape
from torchcaps.ops.convolution import convolve
from torchcaps.ops.convolution.reference import Activation
from torchcaps.ops.precision import without_autocast


def glorot_(weight: Tensor, fan_in: int, fan_out: int) -> None:
    """Glorot-uniform weights for a stack of separate maps, each with these fans."""
    bound = math.sqrt(6 / (fan_in + fan_out))
    nn.init.uniform_(weight, -bound, bound)


class CapsuleActivation(BackendLayer):
    """An affine map for each capsule channel, shared over positions, then tanh.

        v[n] = function(weight[n] · s[n] + bias[n] + residual[n])

    Args:
        channels: N.
        capsule_size: D.
        function: The element-wise non-linearity; the paper's is tanh.
        backend: "auto", "reference", "cpu" or "triton".

    Examples:
        >>> CapsuleActivation(8, 16)(torch.rand(2, 7, 7, 8, 16)).shape
        torch.Size([2, 7, 7, 8, 16])
    """

    def __init__(
        self,
        channels: int,
        capsule_size: int,
        *,
        function: Callable[[Tensor], Tensor] = torch.tanh,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(backend)
        check_counts(channels=channels, capsule_size=capsule_size)
        self.function = function
        self.weight = nn.Parameter(torch.empty(channels, capsule_size, capsule_size))
        self.bias = nn.Parameter(torch.empty(channels, capsule_size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        glorot_(self.weight, *self.weight.shape[1:])
        nn.init.zeros_(self.bias)

    def forward(self, s: Tensor, residual: Tensor | None = None) -> Tensor:
        """Activates capsules [..., N, D]; `residual` has the same shape."""
        check_alike("s", s, self.weight)
        check_shape("s", s, ("...", *self.bias.shape))
        if residual is not None:
            check_alike("residual", residual, s)
            check_shape("residual", residual, s.shape)
        if residual is None and self.function is torch.tanh:
            return self._affine(s, "tanh")
        return self.function(self.preactivation(s, residual))

    def preactivation(self, s: Tensor, residual: Tensor | None = None) -> Tensor:
        """The capsules before `function`."""
        z = self._affine(s, "none")
        return z if residual is None else z + residual

    def _affine(self, s: Tensor, activation: Activation) -> Tensor:
        # It is cheap, so it keeps the precision of `s`: class scores come out in float32.
        with without_autocast(s):
            if s.device.type == "cpu" or self.backend == "cpu":
                return self._as_convolution(s, activation)
            return self._as_product(s, activation)

    def _as_convolution(self, s: Tensor, activation: Activation) -> Tensor:
        """A separate matrix for each channel is a grouped 1×1 convolution, as the CPU likes it."""
        N, D = self.bias.shape
        weight, bias = self.weight.reshape(N * D, D, 1, 1), self.bias.flatten()
        maps = s.reshape(-1, 1, 1, N * D).movedim(-1, 1)
        z = convolve(
            maps, weight, bias, (1, 1), ((0, 0), (0, 0)), N, activation, backend=self.backend
        )
        return z.movedim(1, -1).reshape(s.shape)

    def _as_product(self, s: Tensor, activation: Activation) -> Tensor:
        """One batched product: a GPU's convolutions are not made for maps of one pixel."""
        rows = s.reshape(-1, *self.bias.shape).transpose(0, 1)
        z = torch.baddbmm(self.bias.unsqueeze(1).to(s.dtype), rows, self.weight.mT.to(s.dtype))
        z = z.transpose(0, 1).contiguous().view(s.shape)
        return z.tanh() if activation == "tanh" else z

    def extra_repr(self) -> str:
        return f"{self.bias.shape[0]}, {self.bias.shape[1]}"
