"""How nearly a few vectors lie on one line."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from torchcaps.analysis.inference import mean_of_known
from torchcaps.errors import TorchcapsError


@dataclass(frozen=True, kw_only=True, eq=False)
class Alignment:
    """The line that fits each stack of differences. NaN where a stack is zero or not finite.

    Attributes:
        vectors: The unit align vectors [..., D], pointing along the mean difference.
        unoriented: The same vectors with whichever sign the SVD returned.
        ratios: The relative ratios [...], 1 where all differences lie on the line.
    """

    vectors: np.ndarray
    unoriented: np.ndarray
    ratios: np.ndarray


def align(differences: ArrayLike) -> Alignment:
    """Fits a line through the origin to each stack of T differences [..., T, D].

        vector = the first right singular vector of the stack, uncentred
        ratio  = mean over t of |difference[t] · vector| / |difference[t]|

    A zero difference has no direction and is left out of the mean.

    Examples:
        >>> line = align([[-3, -4], [-6, -8]])
        >>> line.vectors.round(3).tolist(), float(line.ratios.round(3))
        ([-0.6, -0.8], 1.0)
    """
    stacks = np.asarray(differences, dtype=np.float64)
    if stacks.ndim < 2 or 0 in stacks.shape[-2:]:
        raise TorchcapsError(f"differences: expected [..., T, D], received {list(stacks.shape)}")
    stacks = np.where(np.isfinite(stacks).all(axis=(-2, -1), keepdims=True), stacks, 0.0)
    first = np.linalg.svd(stacks, full_matrices=False).Vh[..., 0, :]
    first = np.where(np.abs(stacks).max(axis=(-2, -1))[..., None] > 0, first, np.nan)
    along = np.einsum("...td,...d->...t", stacks, first)
    return Alignment(
        vectors=np.where(along.sum(-1, keepdims=True) < 0, -first, first),
        unoriented=first,
        ratios=mean_of_known(np.abs(cosine(stacks, first[..., None, :])), axis=-1),
    )


def cosine(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The cosine along the last axis; NaN for a zero vector."""
    with np.errstate(invalid="ignore"):
        lengths = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
        return np.clip((a * b).sum(-1) / lengths, -1, 1)


def chance_ratios(size: int, *, steps: int = 5, seed: int = 0) -> dict[str, float]:
    """The mean relative ratio of vectors that know nothing about any image, over 4,000 draws.

    Args:
        size: D, the vectors' size.
        steps: T, the vectors in a stack.
        seed: Decides the draws.

    Returns:
        "independent" for independent Gaussian vectors, and "random_walk" for their running sums,
        which is what a merely smooth function scores.

    Examples:
        >>> {name: round(ratio, 2) for name, ratio in chance_ratios(32).items()}
        {'independent': 0.46, 'random_walk': 0.84}
    """
    if size < 1 or steps < 1:
        raise TorchcapsError(f"size and steps must be at least 1, not {size} and {steps}")
    draws = np.random.default_rng(seed).standard_normal((4000, steps, size))
    return {
        "independent": float(align(draws).ratios.mean()),
        "random_walk": float(align(draws.cumsum(axis=1)).ratios.mean()),
    }
