"""Capsules that are connected by dynamic routing within a sliding window."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchcaps.nn.dynamic import DynamicCapsules
from torchcaps.nn.window import PaddingRule, Size, Window
from torchcaps.ops.backends import Backend
from torchcaps.ops.checks import check_counts, check_device, check_shape, check_tensor


class ConvDynamicCapsules(nn.Module):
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
        check_tensor("u", u)
        check_shape("u", u, ("B", *self.window.axes, self.in_channels, self.in_size))
        if mask is not None:
            check_mask(mask, u.shape[:-2], u)
            u = torch.where(mask[..., None, None], u, 0)
        dims = len(self.window.kernel)
        windows = self._windows(u)
        grid, window = windows.shape[: dims + 1], windows.shape[dims + 1 : -1]
        capsules = windows.flatten(dims + 1, -2).flatten(0, dims)
        if not return_couplings:
            return self.routing(capsules).unflatten(0, grid)
        # Empty places hold zero capsules, which change no output; only their couplings need a mask.
        present = u.new_ones(u.shape[:-2], dtype=torch.bool) if mask is None else mask
        present = self._windows(present[..., None, None].expand(*u.shape[:-1], 1))
        v, couplings = self.routing(
            capsules, present.reshape(capsules.shape[:2]), return_couplings=True
        )
        return v.unflatten(0, grid), couplings.unflatten(2, window).unflatten(1, grid)

    def _windows(self, u: Tensor) -> Tensor:
        """[B, *size, M, K] as [B, *size', *kernel, M, K]."""
        padding = self.window.padding(u.shape[1:-2])
        u = F.pad(u, [0, 0, 0, 0, *(amount for pair in reversed(padding) for amount in pair)])
        steps = zip(self.window.kernel, self.window.stride, strict=True)
        for axis, (width, step) in enumerate(steps, start=1):
            u = u.unfold(axis, width, step)
        return u.movedim((len(padding) + 1, len(padding) + 2), (-2, -1))

    def extra_repr(self) -> str:
        return str(self.window)


def check_mask(mask: Tensor, shape: Sequence[int], like: Tensor) -> None:
    check_tensor("mask", mask)
    check_device("mask", mask, like)
    check_shape("mask", mask, shape)
    if mask.dtype != torch.bool:
        raise TypeError(
            f"mask: expected dtype torch.bool, false for padding, received {mask.dtype}"
        )
