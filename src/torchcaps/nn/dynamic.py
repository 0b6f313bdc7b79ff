"""The dense and convolutional layers as CapsNet has them: no input is scaled up."""

from typing import Any

import torch
from torch import Tensor

from torchcaps.nn.dense import DenseCapsules
from torchcaps.nn.local import ConvCapsules
from torchcaps.nn.routed import routing_option
from torchcaps.nn.routing.base import SHORT_START, Routed
from torchcaps.nn.routing.dynamic import DynamicRouting
from torchcaps.nn.window import PaddingRule, Size
from torchcaps.ops.backends import Backend


class CapsNetCapsules(DenseCapsules):
    """Starts at full length, and has dynamic routing's options and bias as its own attributes."""

    iterations, leaky, detach = map(routing_option, ("iterations", "leaky", "detach"))
    bias: Tensor | None

    def __init__(self, *sizes: int, min_length: float = 0, **options: Any) -> None:
        super().__init__(*sizes, min_length=min_length, **options)
        if type(self.routing) is DynamicRouting:
            self.bias, self.routing.bias = self.routing.bias, None
            self._extras += ("bias",)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.weight.div_(SHORT_START)
        if (bias := getattr(self, "bias", None)) is not None:
            bias.zero_()


class DynamicCapsules(CapsNetCapsules):
    """`DenseCapsules` with dynamic routing, on its input as it is: [B, I, K] to [B, J, D].

    See `torchcaps.ops.dynamic_routing` for the formula.

    Args:
        in_capsules: I.
        in_size: K.
        out_capsules: J.
        out_size: D.
        matrices: As in `DenseCapsules`.
        iterations: Routing iterations.
        bias: Learns a bias [J, D] that is added before the squash.
        leaky: Adds a "none of the above" logit to the softmax.
        detach: Treats the couplings as constants in the backward pass.
        backend: "auto", "reference", "cpu" or "triton".

    Examples:
        >>> DynamicCapsules(72, 8, 10, 16)(torch.rand(2, 72, 8)).shape
        torch.Size([2, 10, 16])
    """

    def __init__(
        self,
        in_capsules: int,
        in_size: int,
        out_capsules: int,
        out_size: int,
        *,
        matrices: int | None = None,
        iterations: int = 3,
        bias: bool = False,
        leaky: bool = False,
        detach: bool = False,
        backend: Backend = "auto",
    ) -> None:
        routing = DynamicRouting(iterations, bias=bias, leaky=leaky, detach=detach)
        sizes = in_capsules, in_size, out_capsules, out_size
        super().__init__(*sizes, routing=routing, matrices=matrices, backend=backend)


class ConvDynamicCapsules(ConvCapsules):
    """`ConvCapsules` with dynamic routing, on its input as it is.

    `iterations`, `bias`, `leaky` and `detach` are those of `DynamicCapsules`, and the other
    arguments those of `ConvCapsules`. The matrices are `routing.weight`.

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
        sizes = in_channels, in_size, out_channels, out_size
        window: dict[str, Any] = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
        routing = _RoutingWithMatrices(iterations, bias=bias, leaky=leaky, detach=detach)
        routing.register_parameter("weight", None)  # Before the bias, as in `DynamicCapsules`.
        super().__init__(
            *sizes, routing=routing, dims=dims, min_length=0, backend=backend, **window
        )
        routing.weight = self._parameters.pop("weight")

    @property
    def weight(self) -> Any:  # type: ignore[override]
        return self._parameters.get("weight", self.routing.weight)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.weight.data.div_(SHORT_START)


class _RoutingWithMatrices(DynamicRouting):
    name = DynamicRouting.name
    weight: Any

    def forward(  # type: ignore[override]
        self, u: Tensor, _: Tensor, *, return_couplings: bool, backend: Backend, **inputs: Any
    ) -> Routed:
        # Read only now, after this module's hooks have pruned them.
        inputs |= {"return_couplings": return_couplings, "backend": backend}
        return super().forward(u, self.weight, **inputs)
