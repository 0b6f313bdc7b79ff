"""What the launchers of both routings share: the device, and the sizes of tiles and grids."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

# Triton 3.9 stops fusing multiplies with adds unless it is asked to.
LAUNCH_OPTIONS = {"enable_fp_fusion": True}
SHORTEST_DOT = 16  # tl.dot takes no shorter sum.
# About four for each multiprocessor of the largest cards. A constant cuts every sum in the same
# places on all of them.
_ENOUGH_PROGRAMS = 512


def launching_on(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current GPU, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def product_options(tensor_cores: bool) -> dict[str, Any]:
    """For a kernel with matrix products. TF32 has float16's digits and float32's range."""
    return {"PRECISION": "tf32" if tensor_cores else "ieee", "num_stages": 2, **LAUNCH_OPTIONS}


def aligned(tensor: Tensor) -> Tensor:
    """The tensor contiguous and on a 16-byte boundary. Any other would need its own binaries."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def tiles(size: int, block: int) -> int:
    """How many blocks cover `size`."""
    return -(-size // block)


def block_for(size: int, smallest: int = 1, largest: int | None = None) -> int:
    """The smallest power of two that holds `size`, within these bounds."""
    block = max(smallest, 1 << max(size - 1, 0).bit_length())
    return block if largest is None else min(block, largest)


def split(size: int, block: int, programs: int, most: int = _ENOUGH_PROGRAMS) -> tuple[int, int]:
    """Cuts a long sum into enough parts to fill a GPU, given the programs for each part.

    Returns:
        The number of parts, which is at most `most`, and the blocks in each.
    """
    steps = max(tiles(size, block), 1)
    steps_in_each = tiles(steps, min(tiles(_ENOUGH_PROGRAMS, max(programs, 1)), most))
    return tiles(steps, steps_in_each), steps_in_each
