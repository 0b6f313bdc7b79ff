"""Capsules that are densely connected by dynamic routing."""

import math

import torch
from torch import Tensor, nn

from torchcaps.nn.backend import BackendLayer
from torchcaps.ops import dynamic_routing
from torchcaps.ops.backends import Backend
from torchcaps.ops.checks import check_counts, check_shape, check_tensor


class DynamicCapsules(BackendLayer):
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
        super().__init__(backend)
        T = in_capsules if matrices is None else matrices
        check_counts(in_capsules=in_capsules, in_size=in_size, matrices=T)
        check_counts(out_capsules=out_capsules, out_size=out_size, iterations=iterations)
        if in_capsules % T:
            raise ValueError(f"matrices: expected a divisor of {in_capsules}, received {T}")
        self.in_capsules, self.matrices = in_capsules, matrices
        self.iterations, self.leaky, self.detach = iterations, leaky, detach
        self.weight = nn.Parameter(torch.empty(T, out_capsules, in_size, out_size))
        self.bias = nn.Parameter(torch.empty(out_capsules, out_size)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        T, J, _, D = self.weight.shape
        # Uniform couplings turn inputs of length 0.5 into sums of length gain / 2, and each later
        # iteration adds about gain² · J / (16 D). A 4 here would keep lengths at exactly 0.5; 3.5
        # leaves them a little shorter, because a stack recovers from that but not from saturation.
        gain = 3.5 / (1 + math.sqrt(1 + (self.iterations - 1) * J / D))
        # Votes from one matrix are correlated, so their sum grows faster than the square root.
        spread = math.sqrt(T * D) * (self.in_capsules / T) ** 0.75
        nn.init.normal_(self.weight, std=gain * (J + self.leaky) / spread)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(
        self, u: Tensor, mask: Tensor | None = None, *, return_couplings: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Routes `u`; `mask` [B, I] is false for padding. Couplings are [iterations, B, I, J]."""
        check_tensor("u", u)
        check_shape("u", u, ("B", "I" if self.matrices else self.in_capsules, self.weight.shape[2]))
        return dynamic_routing(
            u,
            self.weight,
            iterations=self.iterations,
            bias=self.bias,
            leaky=self.leaky,
            detach=self.detach,
            mask=mask,
            return_couplings=return_couplings,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        T, J, K, D = self.weight.shape
        return f"{self.in_capsules}, {K}, {J}, {D}, matrices={T}, iterations={self.iterations}"
