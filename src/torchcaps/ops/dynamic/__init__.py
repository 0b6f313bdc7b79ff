"""Dynamic routing: the checks and the choice of back end."""

from typing import Literal, overload

from torch import Tensor

from torchcaps.ops.backends import Backend, accepts, check_backend, cpu_accepts
from torchcaps.ops.checks import check_counts
from torchcaps.ops.dynamic import cpu, reference, triton
from torchcaps.ops.precision import result_dtype, without_autocast
from torchcaps.ops.votes import checked, routing_inputs


@overload
def dynamic_routing(
    u: Tensor,
    weight: Tensor,
    *,
    iterations: int = ...,
    bias: Tensor | None = ...,
    leaky: bool = ...,
    detach: bool = ...,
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
            b[i,j] += vote[i,j] · v[j]

    Sums are taken in float32 or better. The result has `u`'s dtype, or float32 under autocast.

    Args:
        u: Input capsules [B, I, K].
        weight: [I, J, K, D], or [T, J, K, D] with T dividing I: capsule i uses matrix i mod T.
        iterations: How many times the couplings are computed; the first ones are uniform.
        bias: [J, D].
        leaky: Adds a "none of the above" logit, fixed at 0, to the softmax.
        detach: Treats the couplings as constants in the backward pass.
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
    check_backend(backend)
    check_counts(iterations=iterations)
    # A zero capsule casts zero votes, so no back end needs to know about padding.
    x, weight = routing_inputs(u, weight, mask)
    bias = None if bias is None else checked("bias", bias, weight.shape[1::2], u)
    dtype = result_dtype(u)
    with without_autocast(u):
        v, couplings = _route(x, weight, bias, iterations, leaky, detach, return_couplings, backend)
    if not return_couplings:
        return v.to(dtype)
    if mask is not None:
        couplings = couplings * mask.unsqueeze(2)
    return v.to(dtype), couplings.to(dtype)


def _route(
    u: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    iterations: int,
    leaky: bool,
    detach: bool,
    keep_couplings: bool,
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    if accepts("triton", backend, triton.unsupported_reason(u, weight, bias, backend)):
        return triton.route(u, weight, bias, iterations, leaky, detach, keep_couplings)
    if cpu_accepts(backend, u, weight, bias):
        return cpu.route(u, weight, bias, iterations, leaky, detach, keep_couplings)
    return reference.route(u, weight, bias, iterations, leaky, detach)
