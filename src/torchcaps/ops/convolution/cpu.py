"""Convolutions over one or two axes on the kernels in csrc/direct*.cpp and csrc/spectral*.cpp."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchcaps._native import Buffer, call, kernels, new
from torchcaps.ops.convolution.plan import Plan, cheapest_tile, goes_by_rows, tile_sizes
from torchcaps.ops.convolution.reference import Activation, Padding
from torchcaps.ops.custom import operator, refuse_second_derivatives

_ACTIVATIONS = ("none", "relu", "tanh")  # As in csrc/convolution.h.


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: tuple[int, ...],
    padding: Padding,
    groups: int = 1,
    activation: Activation = "none",
    tile: tuple[int, int] = (-1, -1),
) -> Tensor:
    """As the reference, computing in the dtype of x. The result is channels-last.

    `tile` forces the spectral form's transform sizes, or with (0, 0) the direct form.
    """
    if len(stride) == 1:
        images = x.unsqueeze(2), weight.unsqueeze(2), bias, (1, *stride), ((0, 0), *padding)
        return convolve(*images, groups, activation, tile).squeeze(2)
    settings = [*stride, *padding[0], *padding[1], groups, _ACTIVATIONS.index(activation), *tile]
    tensors = x.movedim(1, -1).contiguous(), weight.float().contiguous(), bias.float().contiguous()
    run = _Convolution.apply if torch.is_grad_enabled() else _forward
    return run(*tensors, settings).movedim(-1, 1)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, settings: list[int]) -> Tensor:
        y = _forward(x, weight, bias, settings)
        ctx.settings = settings
        ctx.save_for_backward(x, weight, y if settings[7] else None)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        x, weight, y = ctx.saved_tensors
        wanted = ctx.needs_input_grad[0]
        grad_x, *parameters = _backward(x, weight, y, grad_y.contiguous(), ctx.settings, wanted)
        return grad_x if wanted else None, *parameters, None


def _output_size(
    x: Sequence[int], weight: Sequence[int], settings: Sequence[int]
) -> tuple[int, int]:
    stride_h, stride_w, top, bottom, left, right = settings[:6]
    return (
        (x[1] + top + bottom - weight[2]) // stride_h + 1,
        (x[2] + left + right - weight[3]) // stride_w + 1,
    )


def _plan(x: Tensor, weight: Tensor, settings: list[int]) -> Plan:
    on_matrix_unit = x.dtype == torch.bfloat16 and kernels.instruction_set == "amx"
    return _plan_for(x.shape, weight.shape, tuple(settings), on_matrix_unit)


@functools.lru_cache(maxsize=256)
def _plan_for(
    x: torch.Size, weight: torch.Size, settings: tuple[int, ...], on_matrix_unit: bool
) -> Plan:
    stride_h, stride_w, top, _, left, _, groups, activation, tile_h, tile_w = settings
    (B, H, W, _), (channels, inputs, kernel_h, kernel_w) = x, weight
    size = _output_size(x, weight, settings)
    counts = B, H, W, groups, inputs, channels // groups, kernel_h, kernel_w, stride_h, stride_w
    valid = min(*counts, *size) >= 1 and min(settings[2:6]) >= 0 and 0 <= activation < 3
    if (tile_h, tile_w) not in ((-1, -1), (0, 0)):
        valid = valid and groups == 1 and tile_h in tile_sizes(kernel_h, stride_h)
        valid = valid and tile_w in tile_sizes(kernel_w, stride_w)
    if not valid:
        raise ValueError(f"cannot convolve {[*x]} with {[*weight]} by {[*settings]}")
    plan = Plan(*counts, top, left, *size, activation)
    tile_h, tile_w = cheapest_tile(plan, on_matrix_unit) if tile_h < 0 else (tile_h, tile_w)
    by_rows = tile_h > 0 and goes_by_rows(plan, tile_h, tile_w)
    return plan._replace(tile_h=tile_h, tile_w=tile_w, by_rows=by_rows)


def _shapes(plan: Plan) -> tuple[tuple[int, ...], ...]:
    """Those of the input, the weight, the bias and the output."""
    channels = plan.groups * plan.outputs
    return (
        (plan.batch, plan.height, plan.width, plan.groups * plan.inputs),
        (channels, plan.inputs, plan.kernel_h, plan.kernel_w),
        (channels,),
        (plan.batch, plan.out_h, plan.out_w, channels),
    )


@operator("convolution_forward")
def _forward(x: Tensor, weight: Tensor, bias: Tensor, settings: list[int]) -> Iterator[Tensor]:
    y = new(
        x, (x.shape[0], *_output_size(x.shape, weight.shape, settings), weight.shape[0]), x.dtype
    )
    yield y
    plan = _plan(x, weight, settings)
    x_shape, weight_shape, bias_shape, y_shape = _shapes(plan)
    call(
        "convolution_forward",
        list(plan),
        Buffer(x, x_shape, x.dtype),
        Buffer(weight, weight_shape),
        Buffer(bias, bias_shape),
        Buffer(y, y_shape, x.dtype),
        x.dtype == torch.bfloat16,
    )


@operator("convolution_backward")
def _backward(
    x: Tensor, weight: Tensor, y: Tensor | None, grad_y: Tensor, settings: list[int], for_x: bool
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    grad_x = new(x, x.shape if for_x else (0,), x.dtype)
    grad_weight = new(x, weight.shape)
    grad_bias = new(x, weight.shape[:1])
    yield grad_x, grad_weight, grad_bias
    plan = _plan(x, weight, settings)
    if plan.activation and y is None:
        raise ValueError("y: expected the output, which an activation's gradient needs")
    x_shape, weight_shape, bias_shape, y_shape = _shapes(plan)
    call(
        "convolution_backward",
        list(plan),
        Buffer(x, x_shape, x.dtype),
        Buffer(weight, weight_shape),
        Buffer(y, y_shape, x.dtype),
        Buffer(grad_y, y_shape, x.dtype),
        Buffer(grad_x if for_x else None, x_shape, x.dtype),
        Buffer(grad_weight, weight_shape),
        Buffer(grad_bias, bias_shape),
        x.dtype == torch.bfloat16,
    )
