"""Dynamic routing: the checks and the choice of back end."""

import math
from typing import Literal, overload

from torch import Tensor

from torchcaps.ops.backends import Backend, accepts, check_backend, cpu_accepts
from torchcaps.ops.checks import check_counts
from torchcaps.ops.dynamic import cpu, factorised, reference, summed, triton
from torchcaps.ops.precision import autocast_is_on, result_dtype, without_autocast
from torchcaps.ops.votes import checked, input_weights, masked, routing_inputs

# With fewer positions for each matrix, the factorised kernel leaves too many lanes idle.
_FEWEST_POSITIONS = 4


@overload
def dynamic_routing(
    u: Tensor,
    weight: Tensor,
    *,
    iterations: int = ...,
    bias: Tensor | None = ...,
    leaky: bool = ...,
    detach: bool = ...,
    sharpness: float = ...,
    mask: Tensor | None = ...,
    return_couplings: Literal[False] = ...,
    backend: Backend = ...,
) -> Tensor: ...
@overload
def dynamic_routing(
    u: Tensor,
    weight: Tensor,
    *,
    iterations: int = ...,
    bias: Tensor | None = ...,
    leaky: bool = ...,
    detach: bool = ...,
    sharpness: float = ...,
    mask: Tensor | None = ...,
    return_couplings: bool,
    backend: Backend = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...
def dynamic_routing(
    u: Tensor,
    weight: Tensor,
    *,
    iterations: int = 3,
    bias: Tensor | None = None,
    leaky: bool = False,
    detach: bool = False,
    sharpness: float = 1.0,
    mask: Tensor | None = None,
    return_couplings: bool = False,
    backend: Backend = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Routes I input capsules to J output capsules by agreement.

        vote[i,j] = u[i] · weight[i,j]
        b = 0
        repeat `iterations` times:
            c[i,:]  = softmax over j of b[i,:]
            v[j]    = squash(Σ_i c[i,j] · vote[i,j] + bias[j])
            b[i,j] += sharpness · vote[i,j] · v[j]

    Sums are taken in float32 or better. The result has `u`'s dtype, or float32 under autocast.

    Args:
        u: Input capsules [B, I, K].
        weight: [I, J, K, D], or [T, J, K, D] with T dividing I: capsule i uses matrix i mod T.
        iterations: How many times the couplings are computed; the first ones are uniform.
        bias: [J, D].
        leaky: Adds a "none of the above" logit, fixed at 0, to the softmax.
        detach: Treats the couplings as constants in the backward pass.
        sharpness: A factor on the logits. The paper's is 1; more makes the couplings choose.
        mask: Boolean [B, I], false for padding. Padding may hold anything; its couplings are 0.
        return_couplings: Also returns c as [iterations, B, I, J].
        backend: "auto", "reference", "cpu" or "triton".

    Returns:
        The output capsules v [B, J, D], and the couplings if asked for.

    Examples:
        >>> import torch
        >>> u, weight = torch.randn(1, 3, 4), torch.randn(3, 2, 4, 8)
        >>> v, couplings = dynamic_routing(u, weight, return_couplings=True)
        >>> v.shape, couplings[0, 0, 0]
        (torch.Size([1, 2, 8]), tensor([0.5000, 0.5000]))
    """
    options = iterations, leaky, detach, return_couplings, backend, sharpness
    v, couplings = route(u, weight, None, mask, bias, *options)
    return v if couplings is None else (v, couplings)


def route(
    u: Tensor,
    weight: Tensor,
    activation: Tensor | None,
    mask: Tensor | None,
    bias: Tensor | None,
    iterations: int,
    leaky: bool,
    detach: bool,
    keep_couplings: bool,
    backend: Backend,
    sharpness: float = 1.0,
) -> tuple[Tensor, Tensor | None]:
    """`dynamic_routing`, where `activation` [B, I] weighs the votes' sums but not their logits."""
    check_backend(backend)
    check_counts(iterations=iterations)
    if not 0 < sharpness < math.inf:
        raise ValueError(f"sharpness: expected a number above 0, received {sharpness!r}")
    # A zero capsule casts zero votes, so no back end needs to know about padding.
    x, weight = routing_inputs(u, weight, mask)
    a = None if activation is None else input_weights(activation, u, mask)
    bias = None if bias is None else checked("bias", bias, weight.shape[1::2], u)
    dtype, options = result_dtype(u), (bias, iterations, leaky, detach)
    tensor_cores = autocast_is_on(u)
    with without_autocast(u):
        v, couplings = _on_backend(
            x, weight, a, options, sharpness, keep_couplings, tensor_cores, backend
        )
    return v.to(dtype), masked(couplings, mask).to(dtype) if keep_couplings else None


def _on_backend(
    u: Tensor,
    weight: Tensor,
    a: Tensor | None,
    options: tuple[Tensor | None, int, bool, bool],
    sharpness: float,
    keep_couplings: bool,
    tensor_cores: bool,
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    bias, I, T = options[0], u.shape[1], weight.shape[0]
    flags = *options[1:], keep_couplings, tensor_cores
    is_plain = a is None and sharpness == 1  # The whole-routing kernels know neither.
    if is_plain and accepts(
        "triton", backend, triton.unsupported_reason(u, weight, bias, flags, backend)
    ):
        return triton.route(u, weight, bias, *flags)
    if cpu_accepts(backend, u, weight, bias, a):
        if not keep_couplings and I >= _FEWEST_POSITIONS * T:
            return factorised.route(u, weight, a, *options, sharpness, fused=True)
        if is_plain:
            return cpu.route(u, weight, *options, keep_couplings)
        if I < _FEWEST_POSITIONS * T:
            return summed.route(u, weight, a, *options, sharpness)
    if is_plain and I == T:
        return reference.route(u, weight, *options)
    return factorised.route(u, weight, a, *options, sharpness)
