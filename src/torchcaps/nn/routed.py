"""What the layers that route votes share: their three results, and the call of the routing."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Literal, NamedTuple

from torch import Tensor

from torchcaps.nn.backend import BackendLayer
from torchcaps.nn.couplings import Recordable
from torchcaps.nn.routing import RoutingAlgorithm, create_routing
from torchcaps.nn.routing.base import Loss, Routed, Sizes
from torchcaps.ops import votes
from torchcaps.ops.checks import check_shape, check_tensor
from torchcaps.ops.precision import (
    at_least_float32,
    autocast_is_on,
    result_dtype,
    without_autocast,
)


class Classes(NamedTuple):
    """A class layer's answer."""

    capsules: Tensor  # [B, J, D]
    scores: Tensor  # [B, J] in 0..1
    logits: Tensor | None  # [B, J], if the loss is cross-entropy.


class RoutedLayer(BackendLayer, Recordable):
    """A layer with matrices `weight` [T, J, K, D] and an algorithm `routing`."""

    weight: Tensor
    routing: RoutingAlgorithm
    _grid_of: Literal["inputs", "outputs"] = "inputs"  # As in `Couplings`.

    def forward(
        self,
        u: Tensor,
        mask: Tensor | None = None,
        *,
        activation: Tensor | None = None,
        return_couplings: bool = False,
        _report: Callable[[Routed], object] | None = None,
    ) -> Any:
        """Returns the output capsules, whose lengths are their activations.

        Args:
            u: The layer's input.
            mask: Boolean, false for padding, which may hold anything.
            activation: How much each input capsule counts, in 0..1.
            return_couplings: Also returns the couplings, with the iterations first.
        """
        keep_couplings = return_couplings or self._record is not None
        poses, activations, couplings = routed = self._run(u, mask, activation, keep_couplings)
        if _report is not None:
            _report(routed)
        capsules = poses
        if activations is not None:
            wide = at_least_float32(poses)
            direction = votes.divide(wide, wide.norm(dim=-1, keepdim=True))
            capsules = (direction * activations.unsqueeze(-1)).to(poses.dtype)
        return (capsules, couplings) if return_couplings else capsules

    # Both go through the module's call, so that hooks and pruning apply.
    def route(
        self, u: Tensor, mask: Tensor | None = None, *, activation: Tensor | None = None
    ) -> Routed:
        """Returns the routing's own `poses`, `activations` (or None) and `couplings` (or None)."""
        found: list[Routed] = []
        self(u, mask, activation=activation, return_couplings=True, _report=found.append)
        return found[0]

    def classify(
        self, u: Tensor, mask: Tensor | None = None, *, activation: Tensor | None = None
    ) -> Classes:
        """Returns `capsules`, the paper's `scores` in 0..1, and `logits` (or None); see `loss`."""
        found: list[Routed] = []
        capsules = self(u, mask, activation=activation, _report=found.append)
        poses, activations, _ = found[0]
        with without_autocast(poses):
            scored = self.routing.score(capsules if activations is None else poses, activations)
        return Classes(capsules, *scored)

    @property
    def loss(self) -> Loss:
        """What trains this layer as a class layer: "margin", "cross-entropy" or "spread"."""
        return self.routing.loss

    def reset_parameters(self) -> None:
        self.routing.initialise(self.weight.data, self._sizes)

    def _adopt(
        self, routing: str | RoutingAlgorithm, options: Mapping[str, Any], I: int, *, shared: bool
    ) -> None:
        if isinstance(routing, str):
            routing = create_routing(routing, **options)
        elif not isinstance(routing, RoutingAlgorithm):
            raise TypeError(
                f"routing: expected a name or a RoutingAlgorithm instance, received {routing!r}"
            )
        elif options:
            raise TypeError(f"{', '.join(options)}: give this to the routing instance instead")
        elif routing._adopted:
            routing = copy.deepcopy(routing)  # Its parameters belong to the first layer.
        T, J, K, D = self.weight.shape
        self._sizes = Sizes(I, K, J, D, T, shared)
        routing.build(self._sizes)
        routing._adopted, self.routing = True, routing
        declared = inspect.signature(routing.forward).parameters
        self._extras = tuple(name for name in ("return_couplings", "backend") if name in declared)

    def _run(
        self, u: Tensor, mask: Tensor | None, activation: Tensor | None, keep_couplings: bool
    ) -> Routed:
        """Checks the input, gives it to `_route_list` as lists, and shapes the result."""
        raise NotImplementedError

    def _route_list(
        self,
        u: Tensor,
        activation: Tensor | None,
        mask: Tensor | None,
        keep_couplings: bool,
        grid: Sequence[int],
    ) -> Routed:
        """Routes u [B, I, K], whose padding is zero, and records the couplings.

        They get `grid` in place of I or, if it is a grid of outputs, in place of B.
        """
        poses, activations, couplings = self._call_routing(u, activation, mask, keep_couplings)
        if couplings is None:
            return Routed(poses, activations, None)
        axis = 1 if self._grid_of == "inputs" else 0
        values = couplings.unflatten(axis + 1, grid)
        if self._record is not None:
            with without_autocast(u):
                evidence = self._evidence(u, activation, poses, couplings[-1])
            self._record(
                kind=self.routing.name,
                values=values,
                sums_over=self.routing.sums_over,
                grid_of=self._grid_of,
                leaky=self.routing.leaky,
                evidence=None if evidence is None else evidence.unflatten(axis, grid),
            )
        return Routed(poses, activations, values)

    def _call_routing(
        self, u: Tensor, activation: Tensor | None, mask: Tensor | None, keep_couplings: bool
    ) -> Routed:
        weight, (B, I, _) = self._matrices(), u.shape
        _, J, _, D = weight.shape
        if autocast_is_on(u):
            u, weight = at_least_float32(u), at_least_float32(weight)
            activation = None if activation is None else at_least_float32(activation)
        if not self.routing.shares_matrices:
            weight = votes.each_input(weight, I)
        extras = {
            name: keep_couplings if name == "return_couplings" else getattr(self, name)
            for name in self._extras
        }
        with nullcontext() if self.routing._sees_autocast else without_autocast(u):
            result = self.routing(u, weight, activation=activation, mask=mask, **extras)
        name = self.routing.name
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise TypeError(
                f"routing {name!r}: expected it to return poses, activations, couplings"
            )
        poses, activations, couplings = result
        check_tensor(f"poses of routing {name!r}", poses)
        check_shape(f"poses of routing {name!r}", poses, (B, J, D))
        if activations is not None:
            check_shape(f"activations of routing {name!r}", activations, (B, J))
        if couplings is None or not keep_couplings:
            return Routed(poses, activations, None)
        couplings = couplings.unsqueeze(0) if couplings.dim() == 3 else couplings
        check_shape(f"couplings of routing {name!r}", couplings, ("iterations", B, I, J))
        return Routed(poses, activations, votes.masked(couplings, mask))

    def _matrices(self) -> Tensor:
        return self.weight

    def _evidence(
        self, u: Tensor, activation: Tensor | None, poses: Tensor, couplings: Tensor
    ) -> Tensor | None:
        if (c := self.routing.vote_weights(at_least_float32(couplings))) is None:
            return None
        if activation is not None and self.routing.weighs_votes:
            c = c * activation.unsqueeze(2)
        return votes.length_shares(c, *map(at_least_float32, (u, self._matrices(), poses)))


def routing_option(name: str) -> Any:
    """An attribute of a layer that reads and sets its routing's."""
    return property(
        lambda layer: getattr(layer.routing, name),
        lambda layer, value: setattr(layer.routing, name, value),
    )


def lengthen(u: Tensor, present: Tensor | None, min_length: float) -> Tensor:
    """Scales up each sample of u [B, ..., K] whose root mean square length is below `min_length`.

    The squash squares a short length, so three layers would turn 0.1 into 1e-7.
    """
    if not min_length:
        return u
    squares = at_least_float32(u).square().sum(-1).flatten(1)
    count = max(squares.shape[1], 1) if present is None else present.flatten(1).sum(1).clamp(min=1)
    scale = (min_length * (squares.sum(1) / count + 1e-6).rsqrt()).clamp(min=1)
    return (u * scale.view(-1, *(1 for _ in u.shape[1:]))).to(result_dtype(u))
