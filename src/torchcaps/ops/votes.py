"""What the dense routings share: their arguments, and sums over votes that store no votes.

`u` is [B, I, K] and `weight` [T, J, K, D], where capsule i uses matrix i mod T.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchcaps.ops.checks import check_alike, check_floating, check_mask, check_shape
from torchcaps.ops.precision import at_least_float32


def routing_inputs(u: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Checks all three, and returns `u`, with its padding zeroed, and `weight` in float32."""
    check_floating("u", u)
    check_shape("u", u, ("B", "I", "K"))
    B, I, K = u.shape
    check_alike("weight", weight, u)
    check_shape("weight", weight, ("I", "J", K, "D"))
    if weight.numel() == 0:
        raise ValueError(f"weight: expected no empty axis, received {list(weight.shape)}")
    if I % weight.shape[0]:
        raise ValueError(
            f"weight: expected a first axis of {I} input capsules, or a divisor of it, "
            f"received {list(weight.shape)}"
        )
    check_mask(mask, (B, I), u)
    return at_least_float32(masked(u, mask)), at_least_float32(weight)


def checked(name: str, tensor: Tensor, shape: Sequence[int], u: Tensor) -> Tensor:
    """A further argument, which must have this shape and be like `u`, in float32."""
    check_alike(name, tensor, u)
    check_shape(name, tensor, shape)
    return at_least_float32(tensor)


def input_weights(activation: Tensor | None, u: Tensor, mask: Tensor | None) -> Tensor:
    """How much each input counts, [B, I, 1]: its activation or else 1, and 0 for padding."""
    a = u.new_ones(u.shape[:2]) if activation is None else activation
    return masked(checked("activation", a, u.shape[:2], u).unsqueeze(2), mask)


def masked(x: Tensor, mask: Tensor | None) -> Tensor:
    """`x` [..., I, any] with zeros where `mask` [..., I] is false."""
    return x if mask is None else torch.where(mask.unsqueeze(-1), x, 0)


def divide(x: Tensor, by: Tensor) -> Tensor:
    """x / by for a sum or a length `by`, with finite values and gradients where both are 0."""
    return x / torch.where(by > 1e-30, by, 1)


def by_matrix(x: Tensor, T: int) -> Tensor:
    """[B, I, ...] as [B, I / T, T, ...]."""
    return x.unflatten(1, (x.shape[1] // T, T))


def each_input(parameter: Tensor, I: int) -> Tensor:
    """[T, ...] as [I, ...]."""
    T = parameter.shape[0]
    return parameter if T == I else parameter.expand(I // T, *parameter.shape).flatten(0, 1)


def compute_votes(u: Tensor, weight: Tensor) -> Tensor:
    """vote[i,j] = u[i] · weight[i,j], as [B, I, J, D]."""
    return torch.einsum("bptk,tjkd->bptjd", by_matrix(u, weight.shape[0]), weight).flatten(1, 2)


def sum_votes(c: Tensor, u: Tensor, weight: Tensor) -> Tensor:
    """Σ_i c[i,j] · vote[i,j], as [B, J, D], for c [B, I, J]."""
    T = weight.shape[0]
    pooled = torch.einsum("bptj,bptk->btjk", by_matrix(c, T), by_matrix(u, T))
    return torch.einsum("btjk,tjkd->bjd", pooled, weight)


def agreement(u: Tensor, weight: Tensor, v: Tensor) -> Tensor:
    """vote[i,j] · v[j], as [B, I, J], for v [B, J, D]."""
    keys = torch.einsum("tjkd,bjd->btjk", weight, v)
    return torch.einsum("bptk,btjk->bptj", by_matrix(u, weight.shape[0]), keys).flatten(1, 2)


def length_shares(c: Tensor, u: Tensor, weight: Tensor, v: Tensor) -> Tensor:
    """Each input's share [B, I, J] of |v[j]|, where v[j] is a shrunk s = Σ_i c[i,j] · vote[i,j].

    share[i,j] = (|v| / |s|) · c[i,j] · vote[i,j] · s / |s|
    """
    s = sum_votes(c, u, weight)
    length = s.norm(dim=2, keepdim=True)
    return c * agreement(u, weight, divide(s, length) * divide(v.norm(dim=2, keepdim=True), length))
