"""The first capsules, made from ordinary features."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn

from torchcaps.nn.convolution import Convolution
from torchcaps.nn.window import PaddingRule, Size, Window
from torchcaps.ops.backends import Backend
from torchcaps.ops.checks import check_counts
from torchcaps.ops.squashing import squash_capsules


class PrimaryCapsules(nn.Module):
    """A convolution whose channels at each position are read as capsules.

    Maps features [B, in_channels, *size] to capsules [B, *size', channels, capsule_size].

    Args:
        in_channels: Channels of the feature map.
        channels: Capsules at each position.
        capsule_size: Elements of each capsule.
        kernel_size: One number, or one for each axis.
        stride: One number, or one for each axis.
        padding: "valid", "same" (TensorFlow's rule), or the zeros at both ends of each axis.
        activation: "squash" as in CapsNet, "relu" as in AR CapsNet (which follows it with
            `CapsuleActivation`), or None.
        dims: 1 for signals, 2 for images, 3 for volumes.
        backend: "auto", "reference", "cpu" or "triton".

    Examples:
        >>> import torch
        >>> layer = PrimaryCapsules(16, 32, 8, kernel_size=9, stride=2)
        >>> layer(torch.rand(1, 16, 20, 20)).shape
        torch.Size([1, 6, 6, 32, 8])
    """

    def __init__(
        self,
        in_channels: int,
        channels: int,
        capsule_size: int,
        *,
        kernel_size: Size = 9,
        stride: Size = 2,
        padding: PaddingRule = "valid",
        activation: Literal["squash", "relu"] | None = "squash",
        dims: int = 2,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        check_counts(channels=channels, capsule_size=capsule_size)
        if activation not in ("squash", "relu", None):
            raise ValueError(
                f"activation: expected 'squash', 'relu' or None, received {activation!r}"
            )
        self.channels, self.capsule_size, self.activation = channels, capsule_size, activation
        window = Window.of(dims, kernel_size, stride, padding)
        self.convolution = Convolution(
            in_channels, channels * capsule_size, window, relu=activation == "relu", backend=backend
        )

    def output_size(self, size: Sequence[int]) -> tuple[int, ...]:
        """The positions along each axis for an input of this spatial size."""
        return self.convolution.window.output_size(size)

    def forward(self, features: Tensor) -> Tensor:
        """Turns features [B, C, *size] into capsules [B, *size', channels, capsule_size]."""
        maps = self.convolution(features).movedim(1, -1)
        capsules = maps.unflatten(-1, (self.channels, self.capsule_size))
        if self.activation != "squash":
            return capsules
        return squash_capsules(capsules, backend=self.convolution.backend)

    def extra_repr(self) -> str:
        return f"{self.channels} of size {self.capsule_size}, activation={self.activation}"
