"""Counts the arithmetic of a step's convolutions and dense layers, in the form that is run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from torchcaps.ops.convolution import cpu, plan


def operations(step: Callable[[], object]) -> int:
    """Multiplications and additions, without those of Fourier transforms and routing."""

    def forward(x: Tensor, weight: Tensor, bias: Tensor, settings: list[int], **_: Any) -> int:
        return _convolution(x, weight, settings)

    def backward(x: Tensor, weight: Tensor, *others: Any, **_: Any) -> int:
        *_tensors, settings, for_x = others
        return (1 + for_x) * _convolution(x, weight, settings)

    ours = torch.ops.torchcaps
    formulas: dict[Any, Any] = {
        ours.convolution_forward: forward,
        ours.convolution_backward: backward,
    }
    for formula in formulas.values():
        formula._get_raw = True  # Tensors, not their shapes: the form depends on the dtype.
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        step()
    return counter.get_total_flops()


def _convolution(x: Tensor, weight: Tensor, settings: list[int]) -> int:
    chosen = cpu._plan(x, weight, settings)
    if not chosen.tile_h:
        return 2 * chosen.batch * chosen.out_h * chosen.out_w * weight.numel()
    rows, bins, inputs, outputs = plan._spectral_sizes(chosen, chosen.tile_h, chosen.tile_w)
    return 2 * rows * bins * inputs * outputs
