"""The sizes of a convolution, and the choice between its direct and its spectral form."""

import itertools
from typing import NamedTuple

LARGEST_TILE = 16  # As in csrc/fourier.h.

# The spectral form's other work, in the unit of its products: transforming one weight costs as much
# as multiplying it with this many rows, and transforming one input or output as this many channels.
_WEIGHT_TRANSFORM_ROWS = 40
_MAP_TRANSFORM_CHANNELS, _MAP_TRANSFORM_CHANNELS_BY_ROWS = 60, 20
# A matrix unit speeds up only the products, so there the spectral form must save this much more.
_MATRIX_UNIT_HANDICAP = 2.5
# By rows, the transformed weights must stay in cache, and every thread needs strips of rows.
_MOST_WEIGHTS_BY_ROWS, _FEWEST_ROWS_BY_ROWS = 2**18, 128


class Plan(NamedTuple):
    """The fields of `Convolution` in csrc/convolution.h, in its order."""

    batch: int
    height: int
    width: int
    groups: int
    inputs: int
    outputs: int
    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    top: int
    left: int
    out_h: int
    out_w: int
    activation: int
    tile_h: int = 0
    tile_w: int = 0
    by_rows: bool = False


def tile_sizes(kernel: int, stride: int) -> range:
    """The transform sizes along one axis that hold a phase of the kernel."""
    taps = _ceil_div(kernel, stride)
    return range(taps + taps % 2, LARGEST_TILE + 1, 2) if kernel >= stride else range(0)


def cheapest_tile(plan: Plan, on_matrix_unit: bool = False) -> tuple[int, int]:
    """The spectral form's best transform sizes, or (0, 0) where the direct form is faster."""
    best = 0, 0
    least: float = plan.batch * plan.out_h * plan.out_w * plan.kernel_h * plan.kernel_w
    least *= plan.inputs * plan.outputs
    least /= _MATRIX_UNIT_HANDICAP if on_matrix_unit else 1
    if plan.groups == 1:
        heights = tile_sizes(plan.kernel_h, plan.stride_h)
        for tile in itertools.product(heights, tile_sizes(plan.kernel_w, plan.stride_w)):
            if (cost := _spectral_cost(plan, *tile)) < least:
                best, least = tile, cost
    return best


def goes_by_rows(plan: Plan, tile_h: int, tile_w: int) -> bool:
    """Whether the spectral form divides its work by rows; see csrc/spectral.h."""
    rows, bins, inputs, outputs = _spectral_sizes(plan, tile_h, tile_w)
    return bins * inputs * outputs <= _MOST_WEIGHTS_BY_ROWS and rows >= _FEWEST_ROWS_BY_ROWS


def _spectral_cost(plan: Plan, tile_h: int, tile_w: int) -> int:
    rows, bins, inputs, outputs = _spectral_sizes(plan, tile_h, tile_w)
    blocks, channels = _ceil_div(rows, 128), _MAP_TRANSFORM_CHANNELS
    if goes_by_rows(plan, tile_h, tile_w):
        blocks, channels = 1, _MAP_TRANSFORM_CHANNELS_BY_ROWS
    products = inputs * outputs * (rows + _WEIGHT_TRANSFORM_ROWS * blocks)
    return bins * (products + rows * (inputs + outputs) * channels)


def _spectral_sizes(plan: Plan, tile_h: int, tile_w: int) -> tuple[int, int, int, int]:
    """The rows and bins, and the inputs and outputs of each bin's product."""
    rows = plan.batch
    rows *= _ceil_div(plan.out_h, tile_h - _ceil_div(plan.kernel_h, plan.stride_h) + 1)
    rows *= _ceil_div(plan.out_w, tile_w - _ceil_div(plan.kernel_w, plan.stride_w) + 1)
    bins = 4 + 3 * (tile_h * tile_w - 4) // 2
    inputs = 32 * _ceil_div(plan.inputs, 32) * plan.stride_h * plan.stride_w
    return rows, bins, inputs, 32 * _ceil_div(plan.outputs, 32)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
