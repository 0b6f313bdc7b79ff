"""Choices that keep a capsule network near the papers' size, and learning, on other data."""

import math
from collections.abc import Sequence

RECONSTRUCTION_WEIGHT = 0.0005  # CapsNet's, of the squared error summed over pixels.
MAX_POSITIONS = 40 * 40  # The papers' largest input.
_MAX_RECONSTRUCTED_VALUES = 3 * 32 * 32  # The largest picture that either paper draws.


def reconstruction_size(input_shape: Sequence[int]) -> tuple[int, ...]:
    """The input's size, reduced in proportion if the decoder would grow too large."""
    size = input_shape[1:]
    scale = min(1.0, (_MAX_RECONSTRUCTED_VALUES / math.prod(input_shape)) ** (1 / len(size)))
    return tuple(max(1, round(side * scale)) for side in size)


def stride_to_fit(size: Sequence[int], positions: int = MAX_POSITIONS) -> int:
    """The smallest stride that leaves a map of this size about that many positions."""
    return math.ceil((math.prod(size) / positions) ** (1 / len(size)))


def padding_to_reach(size: Sequence[int], least: int) -> tuple[int, ...]:
    """The zeros at both ends of each axis that make it at least that long."""
    return tuple(max(0, math.ceil((least - side) / 2)) for side in size)


def absent_weight(num_classes: int) -> float:
    """The paper's 0.5 for up to ten classes; beyond, the absent classes keep their total weight."""
    return 0.5 * min(1.0, 9 / max(num_classes - 1, 1))


def stem_notes(
    stride: int | None, padding: Sequence[int] | None = None, *, usual_stride: int = 1
) -> list[str]:
    """Sentences on the adaptations of the first convolution."""
    notes = []
    if stride != usual_stride:
        notes.append(f"the first convolution has stride {stride}")
    if padding and any(padding):
        notes.append(f"the input gets a blank margin of {format_size(padding)}")
    return notes


def format_size(size: Sequence[int]) -> str:
    return "×".join(map(str, size))
