"""Capsules that are routed within a sliding window."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchcaps.nn.couplings import Recordable
from torchcaps.nn.dynamic import DynamicCapsules
from torchcaps.nn.routed import RoutedLayer, lengthen
from torchcaps.nn.routing.base import Routed, RoutingAlgorithm
from torchcaps.nn.window import PaddingRule, Size, Window
from torchcaps.ops.backends import Backend
from torchcaps.ops.checks import check_alike, check_counts, check_mask, check_shape, check_tensor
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
        u, present = _checked_map(self, u, mask)
        check_alike("u", u, self.weight)
        if activation is None:
            u = lengthen(u, None if mask is None else present, self.min_length)
        else:
            check_alike("activation", activation, u)
            check_shape("activation", activation, u.shape[:-1])
            activation = _lists(self.window, masked(activation.unsqueeze(-1), present))[..., 0]
        needs_mask = keep_couplings or not self._algorithm.ignores_zeros
        inside = _lists(self.window, present.unsqueeze(-1))[..., 0] if needs_mask else None
        grid = (u.shape[0], *self.output_size(u.shape[1:-2]))
        poses, activations, couplings = self._route_list(
            _lists(self.window, u), activation, inside, keep_couplings, partial(_on_map, self, grid)
        )
        return Routed(
            poses.unflatten(0, grid),
            None if activations is None else activations.unflatten(0, grid),
            None if couplings is None else _by_tap(self, couplings, grid),
        )

    def extra_repr(self) -> str:
        _, N, K, D = self.weight.shape
        return f"{self.in_channels}, {K}, {N}, {D}, {self.window}"


class ConvDynamicCapsules(Recordable):
    """A convolutional capsule layer with dynamic routing: [B, *size, M, K] to [B, *size', N, D].

        v[position] = dynamic_routing(the capsules in the window at that position, weight)

    Each window is routed on its own, with the same matrices: one for each place in the kernel,
    input channel and output channel. Places outside the map cast no vote.

    Args:
        in_channels: M.
        in_size: K.
        out_channels: N.
        out_size: D.
        kernel_size: One number, or one for each axis.
        stride: One number, or one for each axis.
        padding: "same" (TensorFlow's rule), "valid", or the empty places at both ends of each axis.
        iterations: Routing iterations.
        bias: Learns a bias [N, D] that is added before the squash.
        leaky: Adds a "none of the above" logit to the softmax.
        detach: Treats the couplings as constants in the backward pass.
        dims: 1 for signals, 2 for images, 3 for volumes.
        backend: "auto", "reference", "cpu" or "triton".

    Examples:
        >>> layer = ConvDynamicCapsules(4, 8, 6, 12, stride=2)
        >>> layer(torch.rand(2, 14, 14, 4, 8)).shape
        torch.Size([2, 7, 7, 6, 12])
    """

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
        iterations: int = 3,
        bias: bool = False,
        leaky: bool = False,
        detach: bool = False,
        dims: int = 2,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        check_counts(in_channels=in_channels, out_channels=out_channels)
        self.window = Window.of(dims, kernel_size, stride, padding)
        self.in_channels, self.in_size = in_channels, in_size
        self.routing = DynamicCapsules(
            math.prod(self.window.kernel) * in_channels,
            in_size,
            out_channels,
            out_size,
            iterations=iterations,
            bias=bias,
            leaky=leaky,
            detach=detach,
            backend=backend,
        )

    def output_size(self, size: Sequence[int]) -> tuple[int, ...]:
        """The positions along each axis for an input of this spatial size."""
        return self.window.output_size(size)

    def forward(
        self, u: Tensor, mask: Tensor | None = None, *, return_couplings: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Routes each window of `u`.

        Args:
            u: [B, *size, M, K].
            mask: Boolean [B, *size], false for positions that cast no vote.
            return_couplings: Also returns them as [iterations, B, *size', *kernel, M, N].
        """
        u, present = _checked_map(self, u, mask)
        capsules, grid = _lists(self.window, u), (u.shape[0], *self.output_size(u.shape[1:-2]))
        if not return_couplings and self._record is None:
            return self.routing(capsules).unflatten(0, grid)
        # Empty places hold zero capsules, which change no output; only their couplings need a mask.
        inside = _lists(self.window, present.unsqueeze(-1))[..., 0]
        with self.routing._recording(partial(_on_map, self, grid) if self._record else None):
            v, couplings = self.routing(capsules, inside, return_couplings=True)
        v = v.unflatten(0, grid)
        return (v, _by_tap(self, couplings, grid)) if return_couplings else v

    def extra_repr(self) -> str:
        return str(self.window)


_Layer = ConvCapsules | ConvDynamicCapsules


def _checked_map(layer: _Layer, u: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """`u` with its padding zeroed, and whether each of its capsules is present [B, *size, M]."""
    check_tensor("u", u)
    check_shape("u", u, ("B", *layer.window.axes, layer.in_channels, layer.in_size))
    check_mask(mask, u.shape[:-2], u)
    if mask is None:
        return u, u.new_ones((), dtype=torch.bool).expand(u.shape[:-1])
    present = mask.unsqueeze(-1).expand(u.shape[:-1])
    return masked(u, present), present


def _lists(window: Window, u: Tensor) -> Tensor:
    """[B, *size, M, K] as one list of capsules for each window: [windows, taps · M, K]."""
    dims = len(window.kernel)
    return window.unfold(u).flatten(dims + 1, -2).flatten(0, dims)


def _by_tap(layer: _Layer, couplings: Tensor, grid: Sequence[int]) -> Tensor:
    return couplings.unflatten(2, (*layer.window.kernel, layer.in_channels)).unflatten(1, grid)


def _on_map(
    layer: _Layer, grid: Sequence[int], *, values: Tensor, evidence: Tensor | None, **fields: Any
) -> None:
    """Records the couplings of a batch of windows on the map of outputs."""
    assert layer._record is not None
    evidence = None if evidence is None else evidence.unflatten(0, grid)
    fields |= {"values": values.unflatten(1, grid), "evidence": evidence, "grid_of": "outputs"}
    layer._record(**fields)
