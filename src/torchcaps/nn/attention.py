"""Capsule layers that are connected by attention routing."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from torchcaps.nn.activation import CapsuleActivation, glorot_
from torchcaps.nn.backend import BackendLayer
from torchcaps.nn.couplings import Recordable
from torchcaps.nn.window import PaddingRule, Size, Window
from torchcaps.ops import attention_routing
from torchcaps.ops.backends import Backend
from torchcaps.ops.checks import check_alike, check_counts, check_shape
from torchcaps.ops.convolution import convolve
from torchcaps.ops.dropout import dropout


class ConvAttentionCapsules(BackendLayer, Recordable):
    """A convolutional capsule layer of AR CapsNet: [B, *size, M, K] to [B, *size', N, D].

        vote[n,m] = convolution of dropout(u[m]) with transform_weight[m,n]
        s         = attention_routing(vote, attention_weight)
        v[n]      = tanh(A[n] · s[n] + a[n])        with `residual`, tanh(… + u[n])

    Args:
        in_channels: M.
        in_size: K.
        out_channels: N.
        out_size: D.
        kernel_size: One number, or one for each axis.
        stride: One number, or one for each axis.
        padding: "same" (TensorFlow's rule), "valid", or the zeros at both ends of each axis.
        dropout: The chance that an input element is dropped in training.
        residual: Adds the input, before dropout, inside the tanh. The layer must keep its shape.
        function: The element-wise non-linearity; the paper's is tanh.
        dims: 1 for signals, 2 for images, 3 for volumes.
        backend: "auto", "reference", "cpu" or "triton".

    Examples:
        >>> layer = ConvAttentionCapsules(8, 16, 4, 32, stride=2)
        >>> layer(torch.rand(2, 14, 14, 8, 16)).shape
        torch.Size([2, 7, 7, 4, 32])
    """

    _map_size: tuple[int, ...] | None = None  # The only size that the layer takes.

    def __init__(
        self,
        in_channels: int,
        in_size: int,
        out_channels: int,
        out_size: int,
        *,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: PaddingRule = "same",
        dropout: float = 0.0,
        residual: bool = False,
        function: Callable[[Tensor], Tensor] = torch.tanh,
        dims: int = 2,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(backend)
        check_counts(in_channels=in_channels, in_size=in_size)
        check_counts(out_channels=out_channels, out_size=out_size)
        M, K, N, D = in_channels, in_size, out_channels, out_size
        self.window = Window.of(dims, kernel_size, stride, padding)
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout: expected at least 0 and below 1, received {dropout!r}")
        probe = tuple(width + 1 for width in self.window.kernel)
        if residual and ((M, K) != (N, D) or self.output_size(probe) != probe):
            raise ValueError(
                "residual: expected a layer that keeps its input's shape, received "
                f"{M} capsules of {K} to {N} of {D}, {self.window}"
            )
        self.dropout, self.residual = dropout, residual
        self.transform_weight = nn.Parameter(torch.empty(M, N, D, K, *self.window.kernel))
        self.transform_bias = nn.Parameter(torch.empty(M, N, D))
        self.attention_weight = nn.Parameter(torch.empty(N, M, M, D))
        self.activation = CapsuleActivation(N, D, function=function, backend=backend)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        M, _, D, K = self.transform_weight.shape[:4]
        taps = math.prod(self.window.kernel)
        glorot_(self.transform_weight, K * taps, D * taps)
        nn.init.zeros_(self.transform_bias)
        glorot_(self.attention_weight, M * D, M * D)

    def output_size(self, size: Sequence[int]) -> tuple[int, ...]:
        """The positions along each axis for an input of this spatial size."""
        return self.window.output_size(size)

    def forward(
        self, u: Tensor, *, return_couplings: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Returns the output capsules, and the couplings [..., N, M] if asked for."""
        s, couplings = self._route(self._votes(u))
        capsules = self._shaped(self.activation(s, u if self.residual else None))
        return (capsules, self._shaped(couplings)) if return_couplings else capsules

    def _votes(self, u: Tensor) -> Tensor:
        """[B, *size', N, M, D]."""
        M, N, D, K = self.transform_weight.shape[:4]
        check_alike("u", u, self.transform_weight)
        check_shape("u", u, ("B", *(self._map_size or self.window.axes), M, K))
        kept = dropout(u, self.dropout, backend=self.backend) if self.training else u
        # One group for each input channel. With channels last, all the reshaping is free.
        maps = convolve(
            kept.flatten(-2).movedim(-1, 1),
            self.transform_weight.flatten(0, 2),
            self.transform_bias.flatten(),
            self.window.stride,
            self.window.padding(u.shape[1:-2]),
            groups=M,
            backend=self.backend,
        )
        return maps.movedim(1, -1).unflatten(-1, (M, N, D)).transpose(-3, -2)

    def _route(self, votes: Tensor) -> tuple[Tensor, Tensor]:
        """Routes each position's votes on their own, to sums [..., N, D] and couplings."""
        s, couplings = attention_routing(
            votes, self.attention_weight, return_couplings=True, backend=self.backend
        )
        if self._record is not None:
            values = couplings.mT.unsqueeze(0)
            self._record(kind="attention", values=values, sums_over="inputs", grid_of="outputs")
        return s, couplings

    def _shaped(self, x: Tensor) -> Tensor:
        """Drops the single position that a kernel over the whole map leaves."""
        return x.flatten(1, -2) if self._map_size else x

    def extra_repr(self) -> str:
        M, N, D, K = self.transform_weight.shape[:4]
        return (
            f"{M}, {K}, {N}, {D}, {self.window}, dropout={self.dropout}, residual={self.residual}"
        )


class FullAttentionCapsules(ConvAttentionCapsules):
    """An attention layer whose kernel is as large as its input: [B, *size, M, K] to [B, N, D].

    Args:
        in_channels: M.
        in_size: K.
        out_capsules: N, usually the number of classes.
        out_size: D.
        map_size: The input's positions along each of its 1, 2 or 3 axes.
        dropout: The chance that an input element is dropped in training.
        function: The element-wise non-linearity; the paper's is tanh.
        backend: "auto", "reference", "cpu" or "triton".

    Examples:
        >>> layer = FullAttentionCapsules(8, 32, 10, 32, map_size=(7, 7))
        >>> layer(torch.rand(2, 7, 7, 8, 32)).shape
        torch.Size([2, 10, 32])
    """

    def __init__(
        self,
        in_channels: int,
        in_size: int,
        out_capsules: int,
        out_size: int,
        *,
        map_size: Sequence[int],
        dropout: float = 0.0,
        function: Callable[[Tensor], Tensor] = torch.tanh,
        backend: Backend = "auto",
    ) -> None:
        if not isinstance(map_size, Sequence) or not 1 <= len(map_size) <= 3:
            raise ValueError(f"map_size: expected 1, 2 or 3 sizes, received {map_size!r}")
        super().__init__(
            in_channels,
            in_size,
            out_capsules,
            out_size,
            kernel_size=map_size,
            padding="valid",
            dropout=dropout,
            function=function,
            dims=len(map_size),
            backend=backend,
        )
        self._map_size = self.window.kernel
