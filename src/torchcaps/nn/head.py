"""Class capsules on top of any backbone."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from torchcaps.nn.former import has_former_defaults
from torchcaps.nn.routed import RoutedLayer, routing_option
from torchcaps.nn.routing.base import Routed, RoutingAlgorithm
from torchcaps.ops.backends import Backend
from torchcaps.ops.checks import check_alike, check_counts, check_mask
from torchcaps.ops.precision import at_least_float32, result_dtype
from torchcaps.ops.votes import masked

# Small enough for Adam's usual rate to move the matrices; a constant factor supplies their scale.
_WEIGHT_STD = 0.03
# Larger votes make the couplings matter sooner; on photographs 3 did better than 1.
_VOTE_SCALE = 3.0
_MANY_CLASSES = 16


class CapsuleHead(RoutedLayer):
    """Turns a feature map or a sequence of any size into class capsules [B, J, D].

        x    = features / their root mean square over the sample
        u[p] = squash(linear(x[p]))        `channels` primary capsules at each position p
        w    = softmax over positions of linear(x[p])
        v    = routing(u, gain · weight), in which position p counts w[p]

    All positions share the matrices, so their order does not matter, and padding counts nowhere.
    A mask is [B, *size], and couplings are [iterations, B, *size, channels, J].

    Args:
        in_features: C, the features at each position.
        num_classes: J.
        routing: A name from `list_routings()`, or a `RoutingAlgorithm`. By default
            "class-attention", as in `capsule-head`; with `iterations`, "dynamic".
        channels: Primary capsules at each position.
        primary_size: K.
        capsule_size: D.
        iterations: Routing iterations; by default the routing's own, or for EM with more than
            16 classes one.
        channels_last: Whether C is the last axis or the second. By default it is the last of a
            sequence [B, length, C] and the second of a map [B, C, H, W] or [B, C, depth, H, W].
        backend: "auto", "reference", "cpu" or "triton".

    Examples:
        >>> head = CapsuleHead(64, 10)
        >>> head(torch.rand(2, 64, 7, 7)).shape
        torch.Size([2, 10, 16])
        >>> mask = torch.arange(20) < torch.tensor([[20], [12]])
        >>> head(torch.rand(2, 20, 64), mask).norm(dim=-1).shape
        torch.Size([2, 10])
    """

    weight: nn.Parameter
    averages: Tensor
    iterations = routing_option("iterations")

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        routing: str | RoutingAlgorithm | None = None,
        channels: int = 16,
        primary_size: int = 8,
        capsule_size: int = 16,
        iterations: int | None = None,
        channels_last: bool | None = None,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(backend)
        check_counts(in_features=in_features, num_classes=num_classes, channels=channels)
        check_counts(primary_size=primary_size, capsule_size=capsule_size)
        self.channels_last = channels_last
        self.primary = nn.Linear(in_features, channels * primary_size)
        self.weight = nn.Parameter(torch.empty(channels, num_classes, primary_size, capsule_size))
        # Votes that grew as J, to make up for couplings of 1/J, would saturate the softmax.
        self.gain = math.sqrt(num_classes / (channels * capsule_size)) / _WEIGHT_STD
        options = {} if iterations is None else {"iterations": iterations}
        # Stored runs of users' networks have v = dynamic_routing(gain · u / positions, weight).
        self._averages_first = routing is None and has_former_defaults()
        if routing is None:
            routing = "dynamic" if options or self._averages_first else "class-attention"
        self._adopt(routing, options, channels, shared=True)
        if num_classes > _MANY_CLASSES and not has_former_defaults():
            as_named = isinstance(routing, str) and not options
            self.routing._adapt_to_many_classes(self._sizes, as_named=as_named)
        if not self._averages_first:
            self.position_weight = nn.Parameter(torch.empty(in_features))
            self.register_buffer("averages", torch.zeros((), dtype=torch.bool))
            # Votes that went on growing with the number of classes would saturate the softmax.
            self.gain *= _VOTE_SCALE * min(1, math.sqrt(channels / num_classes))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        fan_in = self.primary.in_features * self.weight.shape[2]
        nn.init.normal_(self.primary.weight, std=1.5 / math.sqrt(fan_in))
        nn.init.zeros_(self.primary.bias)
        if self._averages_first:
            nn.init.normal_(self.weight, std=_WEIGHT_STD)
            return
        super().reset_parameters()
        std = _WEIGHT_STD * self.routing._head_scale * self.routing._head_start
        self.weight.mul_(std / self.weight.square().mean().sqrt().clamp(min=1e-6))
        nn.init.zeros_(self.position_weight)
        if not self.weight.is_meta and not self.routing.weighs_votes:
            self._find_whether_it_averages()

    def _find_whether_it_averages(self) -> None:
        """A routing that takes its own mean over inputs must not get the head's as well.

        Its poses would shrink when one position is repeated, which is what this tries.
        """
        shape, generator = (2, 1, self.primary.in_features), torch.Generator().manual_seed(0)
        one = torch.randn(shape, generator=generator, device="cpu").to(self.weight)
        training, lengths = self.routing.training, []
        self.routing.eval()
        self.averages.fill_(False)
        for x in (one, one.expand(-1, 8, -1)):
            features = x.mT if self.channels_last is False else x
            lengths.append(self._run(features, None, None, keep_couplings=False).poses.norm())
        self.averages.copy_(lengths[1] < lengths[0] / 2)
        self.routing.train(training)

    def forward(  # type: ignore[override]
        self,
        features: Tensor,
        mask: Tensor | None = None,
        *,
        return_couplings: bool = False,
        **rest: Any,
    ) -> Any:
        """Routes the features of every position to the classes.

        Args:
            features: [B, C], a sequence or a map; see `channels_last`.
            mask: Boolean [B, *size], false for padding, which may hold anything.
            return_couplings: Also returns them as [iterations, B, *size, channels, J].
            rest: What `route` and `classify` pass on.
        """
        return super().forward(features, mask, return_couplings=return_couplings, **rest)

    def _run(
        self, features: Tensor, mask: Tensor | None, activation: Tensor | None, keep_couplings: bool
    ) -> Routed:
        if activation is not None:
            raise ValueError("activation: a head takes features, which have no activations")
        x = self._channels_last(features)
        size, (T, _, K, _) = x.shape[1:-1], self.weight.shape
        check_mask(mask, x.shape[:-1], x)
        whole = x.new_ones(x.shape[:-1], dtype=torch.bool) if mask is None else mask
        present = whole[:, None, ..., None].flatten(1, -2)
        mask = None if mask is None else present.expand(-1, -1, T).flatten(1)
        x = at_least_float32(x.unsqueeze(1).flatten(1, -2))
        x = x if mask is None else torch.where(present, x, 0)
        count = present.sum(1, keepdim=True).clamp(min=1).to(x.dtype)
        mean_square = x.square().mean(2, keepdim=True).sum(1, keepdim=True) / count
        x = (x * (mean_square + 1e-12).rsqrt()).to(self.weight.dtype)
        u = self.routing.primary(at_least_float32(self.primary(x)).unflatten(2, (T, K)))
        if self._averages_first:
            u = masked((u * (self.gain / count)[..., None]).flatten(1, 2), mask)
        else:
            logits = at_least_float32(x @ self.position_weight.unsqueeze(1))
            share = torch.where(present, logits, -1e30).softmax(1).expand(-1, -1, T).flatten(1)
            share = torch.where(self.averages, share * count[:, 0], share)
            u, activation = self.routing.weigh_positions(u.flatten(1, 2), share, count[:, 0])
            u = masked(u, mask).to(x.dtype)
            activation = None if activation is None else activation.to(x.dtype)
        poses, activations, c = self._route_list(u, activation, mask, keep_couplings, (*size, T))
        dtype = result_dtype(features)
        return Routed(poses.to(dtype), activations, None if c is None else c.to(dtype))

    def _matrices(self) -> Tensor:
        return at_least_float32(self.weight) if self._averages_first else self.gain * self.weight

    def _channels_last(self, features: Tensor) -> Tensor:
        check_alike("features", features, self.weight)
        C = self.primary.in_features
        last = features.dim() == 3 if self.channels_last is None else self.channels_last
        if features.dim() < 2 or features.shape[-1 if last else 1] != C:
            expected = f"[B, ..., {C}]" if last else f"[B, {C}, ...]"
            raise ValueError(
                f"features: expected shape {expected}, received {list(features.shape)}; "
                f"for the other layout, build the head with channels_last={not last}"
            )
        return features if last else features.movedim(1, -1)

    def extra_repr(self) -> str:
        T, J, K, D = self.weight.shape
        return f"{T} of size {K} to {J} of size {D}"
