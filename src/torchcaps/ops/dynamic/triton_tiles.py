"""What the launchers of both routings share: the device, and the sizes of tiles and grids."""

from contextlib import AbstractContextManager, nullcontext

import torch

# Triton 3.9 stops fusing multiplies with adds unless it is asked to.
LAUNCH_OPTIONS = {"enable_fp_fusion": True}
SHORTEST_DOT = 16  # tl.dot takes no shorter sum.
# About four for each multiprocessor of the largest cards. A constant cuts every sum in the same
# places on all of them.
_ENOUGH_PROGRAMS = 512


def launching_on(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current GPU, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def tiles(size: int, block: int) -> int:
    """How many blocks cover `size`."""
    return -(-size // block)


def block_for(size: int, smallest: int = 1, largest: int | None = None) -> int:
    """The smallest power of two that holds `size`, within these bounds."""
    block = max(smallest, 1 << max(size - 1, 0).bit_length())
    return block if largest is None else min(block, largest)


def split(size: int, block: int, programs: int) -> tuple[int, int]:
    """Cuts a long sum into enough parts to fill a GPU, given the programs for each part.

    Returns:
        The number of parts, and the terms in each: a multiple of `block`.
    """
    steps = max(tiles(size, block), 1)
    steps_in_each = tiles(steps, tiles(_ENOUGH_PROGRAMS, max(programs, 1)))
    return tiles(steps, steps_in_each), steps_in_each * block
