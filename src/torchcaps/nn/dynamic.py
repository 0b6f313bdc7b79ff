"""Capsules that are densely connected by dynamic routing."""

import torch
from torch import Tensor, nn

from torchcaps.nn.dense import DenseLayer
from torchcaps.nn.routing.base import Routed, initialise_for_squash
from torchcaps.ops import dynamic
from torchcaps.ops.backends import Backend
from torchcaps.ops.checks import check_counts


class DynamicCapsules(DenseLayer):
    """Routes every input capsule to every output capsule: [B, I, K] to [B, J, D].

    See `torchcaps.ops.dynamic_routing` for the formula.

    Args:
        in_capsules: I.
        in_size: K.
        out_capsules: J.
        out_size: D.
        matrices: T, a divisor of I: capsule i uses matrix i mod T. The number of capsule channels
            shares the matrices over positions. With it, any multiple of T inputs is accepted,
            and `in_capsules` only scales the initial weights.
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
        super().__init__(in_capsules, in_size, out_capsules, out_size, matrices, backend)
        check_counts(iterations=iterations)
        self.iterations, self.leaky, self.detach = iterations, leaky, detach
        self.bias = nn.Parameter(torch.empty(out_capsules, out_size)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialise_for_squash(self.weight, self.in_capsules, self.iterations, self.leaky)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _call_routing(
        self, u: Tensor, activation: Tensor | None, mask: Tensor | None, keep_couplings: bool
    ) -> Routed:
        options = self.bias, self.iterations, self.leaky, self.detach, keep_couplings, self.backend
        v, couplings = dynamic.route(u, self.weight, activation, mask, *options)
        return Routed(v, None, couplings)

    def _is_leaky(self) -> bool:
        return self.leaky

    def _vote_weights(self, couplings: Tensor, activation: Tensor | None) -> Tensor | None:
        return super()._vote_weights(couplings, activation) if self.bias is None else None

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, iterations={self.iterations}"
