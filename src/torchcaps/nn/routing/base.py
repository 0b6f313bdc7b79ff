"""What a routing algorithm is."""

import math
from typing import Literal, NamedTuple

from torch import Tensor, nn

from torchcaps.ops.precision import at_least_float32
from torchcaps.ops.squashing.reference import squash
from torchcaps.ops.votes import divide

Loss = Literal["margin", "cross-entropy", "spread"]

# Scores that all start long are quickest lowered by ignoring the input, so layers start short.
# The next layer's `min_length` keeps a stack from fading.
SHORT_START = 0.5


class Sizes(NamedTuple):
    """The layer that a routing serves."""

    in_capsules: int  # I
    in_size: int  # K
    out_capsules: int  # J
    out_size: int  # D
    matrices: int  # T
    shared: bool  # Whether positions share the matrices, so that any multiple of T inputs may come.


class Routed(NamedTuple):
    """A routing's result."""

    poses: Tensor  # [B, J, D]
    activations: Tensor | None  # [B, J]
    couplings: Tensor | None  # [iterations, B, I, J]


class RoutingAlgorithm(nn.Module):
    """How input capsules become output capsules. A subclass needs only `forward`.

    The keywords of its constructor, if it has one, are its options. A layer that is given an
    instance which another layer already holds makes its own copy.

    Attributes:
        loss: What trains a class layer: "margin", "cross-entropy" or "spread".
        sums_over: Whether the couplings sum to 1 over the "outputs" or the "inputs".
        leaky: Whether they sum to less.
        shares_matrices: Whether `forward` takes `weight` [T, J, K, D] with T dividing I. If not,
            the layer repeats shared matrices to [I, J, K, D].
        weighs_votes: Whether `activation` multiplies each vote in the sums over inputs.
        ignores_zeros: Whether a zero capsule changes no output, so that it needs no mask.
        scores_sum_to_one: Whether they always do, which rules out several labels for an image.

    Examples:
        >>> import torch
        >>> from torchcaps import nn, ops
        >>> class Uniform(nn.RoutingAlgorithm):
        ...     def forward(self, u, weight, *, activation=None, mask=None):
        ...         votes = torch.einsum("bik,ijkd->bijd", u, weight)
        ...         couplings = torch.zeros_like(votes[..., 0]).softmax(2)
        ...         return ops.squash((couplings[..., None] * votes).sum(1)), None, couplings
        >>> nn.DenseCapsules(12, 4, 3, 8, routing=Uniform())(torch.rand(2, 12, 4)).shape
        torch.Size([2, 3, 8])
    """

    name = "RoutingAlgorithm"
    loss: Loss = "margin"
    sums_over: Literal["outputs", "inputs"] = "outputs"
    leaky = False
    shares_matrices = False
    weighs_votes = False
    ignores_zeros = False
    scores_sum_to_one = False
    _adopted = False
    _sees_autocast = False  # Whether `forward` turns it off for itself.
    _head_scale = 1.0  # Of the start and the learning rate of a head's matrices.
    _head_start = 1.0  # Of their start alone.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.name = vars(cls).get("name", cls.__name__)

    def forward(
        self,
        u: Tensor,
        weight: Tensor,
        *,
        activation: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Returns poses [B, J, D], activations [B, J] or None, and couplings or None.

        Couplings are [B, I, J] or [iterations, B, I, J]. Without activations, a pose's length is
        its score, so it should be below 1. If the method also declares `return_couplings` or
        `backend`, the layer passes them.

        Args:
            u: [B, I, K], zero for padding.
            weight: [I, J, K, D]: vote[i,j] = u[i] · weight[i,j].
            activation: [B, I], if the layer was given any.
            mask: Boolean [B, I], false for padding, or None.
        """
        raise NotImplementedError(f"routing {self.name!r} defines no forward")

    def build(self, sizes: Sizes) -> None:
        """Creates the routing's own parameters. The layer calls it once."""

    def initialise(self, weight: Tensor, sizes: Sizes) -> None:
        """Fills the layer's `weight` and the routing's own parameters.

        By default, for a squashed sum of votes with couplings near 1 / J.
        """
        initialise_for_squash(weight, sizes.in_capsules, 3, self.leaky)

    def score(self, poses: Tensor, activations: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """A class layer's scores [B, J] in 0..1, and its logits if the loss is cross-entropy."""
        scores = poses.norm(dim=-1) if activations is None else activations
        if self.loss != "cross-entropy":
            return scores, None
        # The poses join the graph, because DistributedDataParallel refuses an unused `weight`.
        return scores, at_least_float32(scores + 0 * poses.sum(-1)).clamp(min=1e-30).log()

    def vote_weights(self, couplings: Tensor) -> Tensor | None:
        """If each pose is a squashed Σ_i c[i,j] · vote[i,j], c for the last couplings [B, I, J]."""
        return None

    def primary(self, s: Tensor) -> Tensor:
        """The non-linearity that makes a head's primary capsules [..., K]."""
        return squash(s)

    def weigh_positions(
        self, u: Tensor, share: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """A head's `u` and `activation`, such that the result does not grow with its map.

        Args:
            u: [B, I, K].
            share: [B, I], which sums to 1 over the positions of each channel.
            positions: Their number [B, 1].
        """
        return (u, share) if self.weighs_votes else (u * share.unsqueeze(2), None)

    def _adapt_to_many_classes(self, sizes: Sizes, *, as_named: bool) -> None:
        """A head calls it before `initialise`; `as_named` if it was given no options."""

    def extra_repr(self) -> str:
        return f"iterations={self.iterations}" if hasattr(self, "iterations") else ""


class ActivatedRouting(RoutingAlgorithm):
    """A routing whose capsules are a pose and an activation."""

    shares_matrices = True
    _pose_scale = _activation_scale = 1.0  # Of a head's primary capsules.

    def split(self, u: Tensor, activation: Tensor | None) -> tuple[Tensor, Tensor]:
        """Without `activation`, reads a capsule's length as that, and its direction as its pose.

        The pose's elements then have a root mean square of 1, as after the papers' normalisation.
        """
        if activation is not None:
            return u, activation
        wide = at_least_float32(u)
        length = wide.norm(dim=2, keepdim=True)
        poses = divide(wide, length) * math.sqrt(u.shape[2])
        return poses.to(u.dtype), length[..., 0].to(u.dtype)

    def weigh_positions(
        self, u: Tensor, share: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        poses, activation = self.split(u, None)
        return self._pose_scale * poses, self._activation_scale * activation * share * positions


def initialise_for_squash(weight: Tensor, in_capsules: int, iterations: int, leaky: bool) -> None:
    """Draws `SHORT_START` times the matrices that keep capsules of length 0.5 about as long."""
    T, J, _, D = weight.shape
    # Uniform couplings turn inputs of length 0.5 into sums of length gain / 2, and each later
    # iteration adds about gain² · J / (16 D). A 4 here would keep lengths at exactly 0.5; 3.5
    # leaves them a little shorter, because a stack recovers from that but not from saturation.
    gain = 3.5 / (1 + math.sqrt(1 + (iterations - 1) * J / D))
    # Votes from one matrix are correlated, so their sum grows faster than the square root.
    spread = math.sqrt(T * D) * (in_capsules / T) ** 0.75
    nn.init.normal_(weight, std=SHORT_START * gain * (J + leaky) / spread)


def truncated_normal_(tensor: Tensor, std: float, mean: float = 0.0) -> None:
    """Draws from a normal distribution that is cut at two deviations."""
    nn.init.trunc_normal_(tensor, mean, std, mean - 2 * std, mean + 2 * std)
