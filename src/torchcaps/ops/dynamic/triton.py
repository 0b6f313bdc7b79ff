"""Dynamic routing on Triton, as operators that `torch.compile` can trace."""

from typing import Any

import torch
from torch import Tensor

from torchcaps.ops import custom, gpu
from torchcaps.ops.backends import Backend
from torchcaps.ops.dynamic import factorised, reference
from torchcaps.ops.gpu_trial import Input, Trial

_LARGEST_CAPSULE = 4096  # The squash holds a whole output capsule in one tile.
_Options = tuple[int, bool, bool, bool, bool]


def unsupported_reason(
    u: Tensor, weight: Tensor, bias: Tensor | None, options: _Options, requested: Backend
) -> str | None:
    """Why the kernels cannot take this call, or None. `options` are `route`'s last arguments."""
    if weight.shape[3] > _LARGEST_CAPSULE:
        return f"its output capsules hold at most {_LARGEST_CAPSULE} elements"
    amounts = u.shape[0], u.shape[1] // weight.shape[0]
    return custom.unsupported_reason(u, weight, bias) or gpu.unsupported_reason(
        requested, (u, weight, bias), _trial, amounts, (bias is not None, *options)
    )


def route(
    u: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    iterations: int,
    leaky: bool,
    detach: bool,
    keep_couplings: bool,
    tensor_cores: bool,
) -> tuple[Tensor, Tensor]:
    """As the reference, for float32. The couplings are empty unless they are to be kept."""
    v, couplings = _TritonRouting.apply(
        u.contiguous(), weight, bias, iterations, leaky, detach, keep_couplings, tensor_cores
    )
    return v, couplings.detach() if detach else couplings


class _TritonRouting(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        u: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        iterations: int,
        leaky: bool,
        detach: bool,
        keep: bool,
        tensor_cores: bool,
    ) -> tuple[Tensor, Tensor]:
        v, couplings, state = _forward(u, weight, bias, iterations, leaky, keep, tensor_cores)
        ctx.save_for_backward(u, weight, state)
        ctx.leaky, ctx.detach, ctx.keep, ctx.has_bias = leaky, detach, keep, bias is not None
        ctx.tensor_cores = tensor_cores
        return v, couplings

    @staticmethod
    def backward(ctx: Any, grad_v: Tensor, grad_c: Tensor) -> tuple[Tensor | None, ...]:
        custom.refuse_second_derivatives()
        u, weight, state = ctx.saved_tensors
        grad_couplings = grad_c if ctx.keep else None
        grad_u, grad_weight, grad_sums = _backward(
            u, weight, state, grad_v, grad_couplings, ctx.leaky, ctx.detach, ctx.tensor_cores
        )
        grad_bias = grad_sums.sum((0, 1)) if ctx.has_bias else None
        return grad_u, grad_weight, grad_bias, None, None, None, None, None


@gpu.operator("triton_dynamic_routing", "torchcaps.ops.dynamic.triton_launch:forward")
def _forward(
    u: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    iterations: int,
    leaky: bool,
    keep: bool,
    tensor_cores: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    (B, I, _), (_, J, _, D) = u.shape, weight.shape
    couplings = u.new_empty((iterations, B, I, J) if keep else (0,))
    return u.new_empty(B, J, D), couplings, u.new_empty(2 * iterations - 1, B, J, D)


@gpu.operator("triton_dynamic_routing_backward", "torchcaps.ops.dynamic.triton_launch:backward")
def _backward(
    u: Tensor,
    weight: Tensor,
    state: Tensor,
    grad_v: Tensor,
    grad_couplings: Tensor | None,
    leaky: bool,
    detach: bool,
    tensor_cores: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_sums = u.new_empty(1 if detach else state.shape[0] // 2 + 1, *grad_v.shape)
    return u.new_empty(u.shape), u.new_empty(weight.shape), grad_sums


def _trial(amounts: tuple[int, ...], shape: tuple[int, ...], options: tuple[Any, ...]) -> Trial:
    (B, P), (T, J, K, D) = amounts, shape
    has_bias, iterations, leaky, detach, keep, tensor_cores = options
    # The sums get lengths near 1, unless that takes votes so long that rounding sways the softmax.
    vote_length = min(J / (P * T) ** 0.5, 1)
    inputs = [Input("u", (B, P * T, K), K**-0.5), Input("weight", shape, vote_length / D**0.5)]
    if has_bias:
        inputs.append(Input("bias", (J, D), D**-0.5))

    def kernel(u: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, ...]:
        return route(u, weight, bias, iterations, leaky, detach, keep, tensor_cores)[: 1 + keep]

    def plain(u: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, ...]:
        """What would run in the kernels' place."""
        if P > 1:
            return factorised.route(u, weight, None, bias, iterations, leaky, detach)[: 1 + keep]
        return reference.route(u, weight, bias, iterations, leaky, detach)[: 1 + keep]

    return Trial("dynamic routing", inputs, kernel, plain, P * T * J * D, tensor_cores)
