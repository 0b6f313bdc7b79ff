"""The sums over votes on the kernel in csrc/vote_sums.cpp."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchcaps._native import Buffer, call, new
from torchcaps.ops.custom import operator, refuse_second_derivatives


class Sums:
    """As the reference's `VoteSums`, or with a centre its `DeviationSums`, for float32."""

    def __init__(self, u: Tensor, weight: Tensor, centre: Tensor | None = None) -> None:
        centre = None if centre is None else centre.contiguous()
        self.tensors = u.contiguous(), weight.contiguous(), centre

    def weighted(self, c: Tensor) -> Tensor:
        return _Sum.apply(*self.tensors, c.contiguous(), None)

    def agreement(self, v: Tensor) -> Tensor:
        return _Sum.apply(*self.tensors, None, v.contiguous())


class _Sum(torch.autograd.Function):
    """Takes one of c and v. The result's gradient then stands in for the other."""

    @staticmethod
    def forward(
        ctx: Any,
        u: Tensor,
        weight: Tensor,
        centre: Tensor | None,
        c: Tensor | None,
        v: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(u, weight, centre, c, v)
        *_, by_c, by_v = _derivatives(u, weight, centre, c, v, c is None)
        return by_c if c is None else by_v

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        u, weight, centre, c, v = ctx.saved_tensors
        grad = grad.contiguous()
        grads = _derivatives(
            u, weight, centre, grad if c is None else c, grad if v is None else v, c is not None
        )
        given = zip(grads, (u, weight, centre, c, v), strict=True)
        return tuple(None if tensor is None else each for each, tensor in given)


@operator("vote_sums")
def _derivatives(
    u: Tensor, weight: Tensor, centre: Tensor | None, c: Tensor | None, v: Tensor | None, by_c: bool
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor, Tensor]]:
    """The derivative by c or else by v. Given both, also those by u, weight and centre."""
    (B, I, K), (T, J, _, D), given = u.shape, weight.shape, (u, weight, centre, c, v)
    shapes = [(B, I, K), (T, J, K, D), (B, J, D), (B, I, J), (B, J, D)]
    both = c is not None and v is not None
    wanted = [both, both, both and centre is not None, by_c, not by_c]
    results = [new(u, shape if keep else (0,)) for shape, keep in zip(shapes, wanted, strict=True)]
    yield tuple(results)  # type: ignore[misc]
    if weight.numel() == 0 or I % T or (v if by_c else c) is None:
        raise ValueError(f"cannot sum the votes of {[*u.shape]} by {[*weight.shape]}")
    written = (each if keep else None for each, keep in zip(results, wanted, strict=True))
    call("vote_sums", *map(Buffer, (*given, *written), shapes * 2), B, I, T, J, K, D)
