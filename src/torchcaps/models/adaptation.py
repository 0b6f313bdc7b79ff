"""Choices that keep a capsule network near the papers' size, and learning, on other data."""

import math

# The largest picture in either paper's experiments: a CIFAR-10 image.
_MAX_RECONSTRUCTED_VALUES = 3 * 32 * 32


def reconstruction_size(input_shape: tuple[int, int, int]) -> tuple[int, int]:
    """The input's height and width, reduced in proportion if the decoder would grow too large."""
    scale = min(1.0, math.sqrt(_MAX_RECONSTRUCTED_VALUES / math.prod(input_shape)))
    return max(1, round(input_shape[1] * scale)), max(1, round(input_shape[2] * scale))


def absent_weight(num_classes: int) -> float:
    """The paper's 0.5 for up to ten classes; beyond, the absent classes keep their total weight."""
    return 0.5 * min(1.0, 9 / max(num_classes - 1, 1))


def stem_notes(
    stride: int | None, padding: tuple[int, int] | None = None, *, usual_stride: int = 1
) -> list[str]:
    """Sentences on the adaptations of the first convolution."""
    notes = [f"the first convolution has stride {stride}"] * (stride != usual_stride)
    if padding and any(padding):
        notes.append("images get {} blank rows and {} blank columns at each edge".format(*padding))
    return notes


def shared_notes(
    input_shape: tuple[int, int, int], size: tuple[int, int] | None, weight: float | None
) -> list[str]:
    """Sentences on the adaptations that all capsule networks make."""
    notes = []
    if size is not None and size != input_shape[1:]:
        notes.append(f"the decoder draws {size[0]}×{size[1]} pixels")
    if weight != 0.5:
        notes.append(f"absent classes weigh {weight:.3g} in the margin loss, not 0.5")
    return notes
