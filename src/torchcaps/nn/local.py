"""Capsules that are routed within a sliding window."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchcaps.nn.routed import RoutedLayer, lengthen
from torchcaps.nn.routing.base import Routed, RoutingAlgorithm
from torchcaps.nn.window import PaddingRule, Size, Window
from torchcaps.ops.backends import Backend
from torchcaps.ops.checks import check_alike, check_counts, check_mask, check_shape
from torchcaps.ops.votes import masked


class ConvCapsules(RoutedLayer):
    """A convolutional capsule layer with any routing: [B, *size, M, K] to [B, *size', N, D].

    Each window is routed on its own, with the same matrices: one for each place in the kernel,
    input channel and output channel. Places outside the map cast no vote. A mask is [B, *size],
    activations are [B, *size, M], and couplings [iterations, B, *size', *kernel, M, N].

    Args:
        in_channels: M.
        in_size: K.
        out_channels: N.
        out_size: D.
        routing: A name from `list_routings()`, or a `RoutingAlgorithm`.
        kernel_size: One number, or one for each axis.
        stride: One number, or one for each axis.
        padding: "same" (TensorFlow's rule), "valid", or the empty places at both ends of each axis.
        dims: 1 for signals, 2 for images, 3 for volumes.
        min_length: As in `DenseCapsules`.
        backend: "auto", "reference", "cpu" or "triton".
        options: Those of a named routing, such as `iterations`.

    Examples:
        >>> layer = ConvCapsules(4, 8, 6, 12, routing="self-routing", stride=2)
        >>> layer(torch.rand(2, 14, 14, 4, 8)).shape
        torch.Size([2, 7, 7, 6, 12])
    """

    _grid_of = "outputs"

    def __init__(
        self,
        in_channels: int,
        in_size: int,
        out_channels: int,
        out_size: int,
        *,
        routing: str | RoutingAlgorithm = "dynamic",
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: PaddingRule = "same",
        dims: int = 2,
        min_length: float = 0.25,
        backend: Backend = "auto",
        **options: Any,
    ) -> None:
        super().__init__(backend)
        check_counts(in_channels=in_channels, in_size=in_size)
        check_counts(out_channels=out_channels, out_size=out_size)
        self.window = Window.of(dims, kernel_size, stride, padding)
        self.in_channels, self.in_size, self.min_length = in_channels, in_size, min_length
        I = math.prod(self.window.kernel) * in_channels
        self.weight = nn.Parameter(torch.empty(I, out_channels, in_size, out_size))
        self._adopt(routing, options, I, shared=False)
        self.reset_parameters()

    def output_size(self, size: Sequence[int]) -> tuple[int, ...]:
        """The positions along each axis for an input of this spatial size."""
        return self.window.output_size(size)

    def _run(
        self, u: Tensor, mask: Tensor | None, activation: Tensor | None, keep_couplings: bool
    ) -> Routed:
        check_alike("u", u, self.weight)
        check_shape("u", u, ("B", *self.window.axes, self.in_channels, self.in_size))
        check_mask(mask, u.shape[:-2], u)
        present = u.new_ones((), dtype=torch.bool) if mask is None else mask.unsqueeze(-1)
        present = present.expand(u.shape[:-1])
        u = u if mask is None else masked(u, present)
        if activation is None:
            u = lengthen(u, None if mask is None else present, self.min_length)
        else:
            check_alike("activation", activation, u)
            check_shape("activation", activation, u.shape[:-1])
            activation = self._lists(masked(activation.unsqueeze(-1), present))[..., 0]
        needs_mask = keep_couplings or not self.routing.ignores_zeros
        inside = self._lists(present.unsqueeze(-1))[..., 0] if needs_mask else None
        grid = (u.shape[0], *self.output_size(u.shape[1:-2]))
        poses, activations, couplings = self._route_list(
            self._lists(u), activation, inside, keep_couplings, grid
        )
        if couplings is not None:
            couplings = couplings.unflatten(-2, (*self.window.kernel, self.in_channels))
        return Routed(
            poses.unflatten(0, grid),
            None if activations is None else activations.unflatten(0, grid),
            couplings,
        )

    def _lists(self, u: Tensor) -> Tensor:
        """[B, *size, M, K] as one list of capsules for each window: [windows, taps · M, K]."""
        dims = len(self.window.kernel)
        return self.window.unfold(u).flatten(dims + 1, -2).flatten(0, dims)

    def extra_repr(self) -> str:
        _, N, K, D = self.weight.shape
        return f"{self.in_channels}, {K}, {N}, {D}, {self.window}"
