"""Class capsules on top of any backbone."""

import math

import torch
from torch import Tensor, nn

from torchcaps.nn.backend import BackendLayer
from torchcaps.nn.local import check_mask
from torchcaps.ops import dynamic_routing, squash
from torchcaps.ops.backends import Backend
from torchcaps.ops.checks import check_alike, check_counts
from torchcaps.ops.precision import at_least_float32, autocast_is_on

# Small enough for Adam's usual rate to move the matrices; a constant factor supplies their scale.
_WEIGHT_STD = 0.03


class CapsuleHead(BackendLayer):
    """Turns a feature map or a sequence of any size into class capsules [B, J, D].

        x    = features / their root mean square over the sample
        u[p] = squash(linear(x[p]))        `channels` primary capsules at each position p
        v    = dynamic_routing(gain · u / number of positions, weight)

    All positions share the matrices, so their order does not matter, and padding counts nowhere.
    A class's score is its capsule's length; train it with `torchcaps.ops.margin_loss`.

    Args:
        in_features: C, the features at each position.
        num_classes: J.
        channels: Primary capsules at each position.
        primary_size: K.
        capsule_size: D.
        iterations: Routing iterations.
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

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        channels: int = 16,
        primary_size: int = 8,
        capsule_size: int = 16,
        iterations: int = 3,
        channels_last: bool | None = None,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(backend)
        check_counts(in_features=in_features, num_classes=num_classes, channels=channels)
        check_counts(primary_size=primary_size, capsule_size=capsule_size, iterations=iterations)
        self.iterations, self.channels_last = iterations, channels_last
        self.primary = nn.Linear(in_features, channels * primary_size)
        self.weight = nn.Parameter(torch.empty(channels, num_classes, primary_size, capsule_size))
        # Votes that grew as J, to make up for couplings of 1/J, would saturate the softmax.
        self.gain = math.sqrt(num_classes / (channels * capsule_size)) / _WEIGHT_STD
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fan_in = self.primary.in_features * self.weight.shape[2]
        nn.init.normal_(self.primary.weight, std=1.5 / math.sqrt(fan_in))
        nn.init.zeros_(self.primary.bias)
        nn.init.normal_(self.weight, std=_WEIGHT_STD)

    def forward(
        self, features: Tensor, mask: Tensor | None = None, *, return_couplings: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Routes the features of every position to the classes.

        Args:
            features: [B, C], a sequence or a map; see `channels_last`.
            mask: Boolean [B, *size], false for padding, which may hold anything.
            return_couplings: Also returns them as [iterations, B, *size, channels, J].
        """
        x = self._channels_last(features)
        size, (T, _, K, _) = x.shape[1:-1], self.weight.shape
        if mask is None:
            mask = x.new_ones(x.shape[:-1], dtype=torch.bool)
        check_mask(mask, x.shape[:-1], x)
        present = mask[:, None, ..., None].flatten(1, -2)
        x = torch.where(present, at_least_float32(x.unsqueeze(1).flatten(1, -2)), 0)
        count = present.sum(1, keepdim=True).clamp(min=1).to(x.dtype)
        mean_square = x.square().mean(2, keepdim=True).sum(1, keepdim=True) / count
        x = (x * (mean_square + 1e-12).rsqrt()).to(self.weight.dtype)
        u = (
            squash(at_least_float32(self.primary(x)).unflatten(2, (T, K)))
            * (self.gain / count)[..., None]
        )
        result = dynamic_routing(
            u.flatten(1, 2),
            at_least_float32(self.weight),
            iterations=self.iterations,
            mask=present.expand(-1, -1, T).flatten(1),
            return_couplings=return_couplings,
            backend=self.backend,
        )
        dtype = u.dtype if autocast_is_on(features) else features.dtype
        if isinstance(result, Tensor):
            return result.to(dtype)
        return result[0].to(dtype), result[1].unflatten(2, (*size, T)).to(dtype)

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
        return f"{T} of size {K} to {J} of size {D}, iterations={self.iterations}"
