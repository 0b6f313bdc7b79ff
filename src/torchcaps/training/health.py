"""Noticing that a training has gone wrong, and saying what to try."""

import math

from torch import Tensor

from torchcaps.training.recipe import Recipe

# No class's score has a larger standard deviation over the images in a collapsed network.
_LEAST_SPREAD = 0.005
_FEWEST_IMAGES = 4
# With a larger standard error, a few unlucky images would make a sound network look like guessing.
_MAX_ERROR = 0.125


def collapse(scores: Tensor, classes: Tensor | None = None) -> str | None:
    """How scores [N, J] show that the network has collapsed, if they do.

    Scores that hardly differ are no collapse as long as they pick the true `classes` [N].
    """
    if len(scores) < _FEWEST_IMAGES:
        return None
    if scores.mean(0).min() > 0.9:
        return "every class scores near 1 on every image"
    if scores.std(0).max() >= _LEAST_SPREAD:
        return None
    if classes is not None:
        right = scores.argmax(1) == classes
        recalls = (classes.bincount(right.float()) / classes.bincount()).nanmean()
        chance, error = _guessing(classes)
        if recalls > chance + 2 * error:
            return None
    if scores.max() < 0.05:
        return "every class scores near 0 on every image"
    return "the output ignores the input, as every image gets the same scores"


def is_chance(balanced_accuracy: float, labels: Tensor) -> bool:
    """Whether guessing could well have reached this mean recall on these class indices."""
    chance, error = _guessing(labels)
    can_tell = chance < 1 and error <= _MAX_ERROR
    return can_tell and balanced_accuracy <= chance + min(2 * error, _MAX_ERROR)


def _guessing(labels: Tensor) -> tuple[float, float]:
    """The mean recall of guesses at these class indices, and its standard error."""
    sizes = [size for size in labels.bincount().tolist() if size]
    chance = 1 / len(sizes)
    return chance, chance * math.sqrt(sum(chance * (1 - chance) / size for size in sizes))


def _lower_rate(recipe: Recipe) -> str:
    return f"{min(recipe.learning_rate / 4, 5e-4):.2g}"


def advice(recipe: Recipe) -> str:
    return (
        f"Try a lower rate (--learning-rate {_lower_rate(recipe)}) or more --epochs, and "
        "check that the labels belong to the images and that the images are not blank; "
        "--model cnn shows whether the data can be learned at all."
    )


def divergence(recipe: Recipe, precision: str, epoch: int, kept: int | None) -> str:
    """The message for a loss, a weight or a score that is not a number."""
    also = "" if precision == "float32" else ", --precision float32"
    state = (
        "No epoch had finished, so there is no checkpoint."
        if kept is None
        else f"The last good checkpoint, of epoch {kept}, is kept."
    )
    return (
        f"training diverged in epoch {epoch}: the loss or the weights became NaN or infinite. "
        f"{state} Try a lower rate (--learning-rate {_lower_rate(recipe)}){also} or "
        "--set clip_norm=1."
    )
