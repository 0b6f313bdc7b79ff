"""Capsules that are densely connected, by any routing."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from torchcaps.nn.routed import RoutedLayer, lengthen
from torchcaps.nn.routing.base import Routed, RoutingAlgorithm
from torchcaps.ops.backends import Backend
from torchcaps.ops.checks import check_alike, check_counts, check_mask, check_shape
from torchcaps.ops.votes import masked


class DenseCapsules(RoutedLayer):
    """Routes every input capsule to every output capsule: [B, I, K] to [B, J, D].

    It also takes a map [B, *size, channels, K] of I capsules in all. A mask and activations have
    the input's shape without K; couplings are [iterations, B, I, J], with I shaped likewise.

    Args:
        in_capsules: I.
        in_size: K.
        out_capsules: J.
        out_size: D.
        routing: A name from `list_routings()`, or a `RoutingAlgorithm`.
        matrices: T, a divisor of I: capsule i uses matrix i mod T. The number of capsule channels
            shares the matrices over positions. With it, any multiple of T inputs is accepted,
            and `in_capsules` only scales the initial weights.
        min_length: A sample whose capsules are shorter than this, as a root mean square, is scaled
            up to it, so that a stack cannot fade to zero. 0 routes every input as it is.
        backend: "auto", "reference", "cpu" or "triton".
        options: Those of a named routing, such as `iterations`.

    Examples:
        >>> layer = DenseCapsules(72, 8, 10, 16, routing="em")
        >>> layer(torch.rand(2, 72, 8)).shape
        torch.Size([2, 10, 16])
        >>> layer.classify(torch.rand(2, 72, 8)).scores.shape, layer.loss
        (torch.Size([2, 10]), 'spread')
    """

    def __init__(
        self,
        in_capsules: int,
        in_size: int,
        out_capsules: int,
        out_size: int,
        *,
        routing: str | RoutingAlgorithm = "dynamic",
        matrices: int | None = None,
        min_length: float = 0.25,
        backend: Backend = "auto",
        **options: Any,
    ) -> None:
        super().__init__(backend)
        I, T = in_capsules, in_capsules if matrices is None else matrices
        check_counts(in_capsules=I, in_size=in_size, matrices=T)
        check_counts(out_capsules=out_capsules, out_size=out_size)
        if I % T:
            raise ValueError(f"matrices: expected a divisor of {I}, received {T}")
        self.in_capsules, self.matrices, self.min_length = I, matrices, min_length
        self.weight = nn.Parameter(torch.empty(T, out_capsules, in_size, out_size))
        self._adopt(routing, options, I, shared=T < I)
        self.reset_parameters()

    def _run(
        self, u: Tensor, mask: Tensor | None, activation: Tensor | None, keep_couplings: bool
    ) -> Routed:
        check_alike("u", u, self.weight)
        shape, (T, _, K, _) = u.shape[1:-1], self.weight.shape
        I = math.prod(shape)
        fits = I % T == 0 if self.matrices else I == T
        if not shape or not fits or u.shape[-1] != K:
            expected = f"a multiple of {T}" if self.matrices else T
            raise ValueError(f"u: expected shape [B, {expected}, {K}], received {list(u.shape)}")
        check_mask(mask, u.shape[:-1], u)
        if mask is not None:
            u, mask = masked(u, mask), mask.flatten(1)
        if activation is None:
            u = lengthen(u, mask, self.min_length)
        else:
            check_alike("activation", activation, u)
            check_shape("activation", activation, u.shape[:-1])
            activation = masked(activation.flatten(1).unsqueeze(2), mask)[..., 0]
        return self._route_list(u.flatten(1, -2), activation, mask, keep_couplings, shape)

    def extra_repr(self) -> str:
        T, J, K, D = self.weight.shape
        return f"{self.in_capsules}, {K}, {J}, {D}, matrices={T}"
