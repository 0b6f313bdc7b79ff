"""Whether a capsule moves along one line as its image shifts or turns."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchcaps.analysis.alignment import align, cosine
from torchcaps.analysis.inference import (
    Progress,
    array,
    batches,
    evaluating,
    for_model,
    mean_of_known,
    present_classes,
)
from torchcaps.analysis.transforms import warp
from torchcaps.checkpoint.model import rebuild
from torchcaps.devices import host_by_default
from torchcaps.errors import TorchcapsError
from torchcaps.models import Classifier

# The two signs of each axis, in turn.
FAMILIES = ("anticlockwise", "clockwise", "right", "left", "down", "up")
SIGNAL_FAMILIES = ("longer", "shorter", "later", "earlier", "stronger", "weaker")
AXES: dict[tuple[str, ...], tuple[str, ...]] = {
    FAMILIES: ("rotation", "x", "y"),
    SIGNAL_FAMILIES: ("stretch", "time", "gain"),
}
STEPS = 5
PASSES = 1 + (len(FAMILIES) + 1) * STEPS  # For each image; the extra family is the unrelated one.
DEFAULT_SIZE = 16  # CapsNet's, for a network without capsules.
_DEGREES_A_STEP, _STRETCH_A_STEP, _GAIN_A_STEP = 5.0, 0.02, 0.05
_ROUNDING = 1e-5  # A smaller relative difference is noise, and has no direction.


@dataclass(frozen=True, kw_only=True, eq=False)
class Equivariance:
    """How the features of B images moved. A figure is NaN where they did not move at all.

    Attributes:
        families: The six families' names: the two signs of rotation, of x and of y; for
            signals, of stretch, of time and of gain.
        classes: The class whose capsule was followed in each image [B].
        vectors: The align vectors [B, 6, D], pointing along the mean difference.
        ratios: The relative ratios [B, 6].
        unrelated_ratios: The ratio [B] under five unrelated transforms of the same strengths.
        cosines: The cosine [B, 3] between the align vectors of the two signs of rotation, x and y.
        unoriented_cosines: The same, with whichever signs the SVD returned.
        step_cosines: The cosine [B, 3, 5] between the two signs' differences at each step.
    """

    families: tuple[str, ...]
    classes: np.ndarray
    vectors: np.ndarray
    ratios: np.ndarray
    unrelated_ratios: np.ndarray
    cosines: np.ndarray
    unoriented_cosines: np.ndarray
    step_cosines: np.ndarray

    def by_class(self, values: np.ndarray) -> dict[int, np.ndarray]:
        """The mean of one of these arrays over the images of each class that has any."""
        return {int(j): mean_of_known(values[self.classes == j]) for j in np.unique(self.classes)}


@host_by_default()
def measure_equivariance(
    model: Classifier,
    images: Tensor,
    labels: Tensor,
    *,
    size: int | None = None,
    seed: int = 0,
    progress: Progress = None,
) -> Equivariance:
    """Follows the true class's capsule as each image shifts by 1 to 5 pixels or turns by 5° to 25°.

    Each family's five differences from the untransformed image's capsule go to `align`.
    `model.features` says what is followed: AR CapsNet's capsule is read before its tanh, and a
    CNN's last hidden layer stands in for one. A volume moves within its slices. A signal is
    stretched by 2% to 10%, shifted by 1 to 5 samples, and amplified by 5% to 25%.
    It costs 36 forward passes for each image.

    Args:
        model: Any network of `create_model` or `load`.
        images: [B, C, H, W] in 0..1.
        labels: Class indices [B], or multi-hot [B, J], of which the first present is followed.
        size: Larger features are projected at random to this size, since ratios depend on it.
            By default a capsule keeps its size, and a CNN's layer is projected to 16.
        seed: Decides the projection and the unrelated transforms.
        progress: Called with the number of forward passes after each batch.

    Examples:
        >>> from torchcaps import create_model
        >>> model = create_model("capsnet", stem_channels=8, channels=2)
        >>> moved = measure_equivariance(model, torch.rand(2, 1, 28, 28), torch.tensor([3, 7]))
        >>> moved.ratios.shape, moved.vectors.shape, list(moved.by_class(moved.ratios))
        ((2, 6), (2, 6, 16), [3, 7])
    """
    present = present_classes(model, images, labels)
    if not present.any(axis=1).all():
        raise TorchcapsError(f"labels: image {present.any(axis=1).argmin()} has no class to follow")
    if size is not None and size < 1:
        raise TorchcapsError(f"size must be at least 1, not {size}")
    classes = present.argmax(axis=1)
    random = np.random.default_rng(seed)
    features = _features(model, images, classes, _moves(len(images), random), progress)
    features = _projected(features, size or model.capsule_size or DEFAULT_SIZE, random)
    origin = features[:, :1]
    differences = features[:, 1:] - origin
    noise = _ROUNDING * np.linalg.norm(origin, axis=-1)
    differences[np.linalg.norm(differences, axis=-1) <= noise] = 0
    differences = differences.reshape(len(images), len(FAMILIES) + 1, STEPS, -1)
    families = differences[:, :-1]
    lines = align(families)

    def between_signs(vectors: np.ndarray) -> np.ndarray:
        return cosine(vectors[:, 0::2], vectors[:, 1::2])

    return Equivariance(
        families=SIGNAL_FAMILIES if model.config.dims == 1 else FAMILIES,
        classes=classes,
        vectors=lines.vectors,
        ratios=lines.ratios,
        unrelated_ratios=align(differences[:, -1]).ratios,
        cosines=between_signs(lines.vectors),
        unoriented_cosines=between_signs(lines.unoriented),
        step_cosines=between_signs(families),
    )


def untrained(model: Classifier, *, seed: int = 0) -> Classifier:
    """The same network with fresh weights, as a control. No random state is disturbed.

    Examples:
        >>> from torchcaps import create_model
        >>> model = create_model("capsnet", stem_channels=8, channels=2)
        >>> untrained(model).config == model.config
        True
    """
    return rebuild(model, seed).to(next(model.parameters())).eval()


def _moves(count: int, random: np.random.Generator) -> Tensor:
    """Steps along the three axes [B · PASSES, 3]: none, each family, then unrelated ones."""
    directions = np.empty((count, len(FAMILIES) + 1, STEPS, 3))
    directions[:, :-1] = np.kron(np.eye(3), [[1], [-1]])[:, None]
    unrelated = random.standard_normal((count, STEPS, 3))
    directions[:, -1] = unrelated / np.linalg.norm(unrelated, axis=-1, keepdims=True)
    moves = (directions * np.arange(1, STEPS + 1)[:, None]).reshape(count, -1, 3)
    return torch.from_numpy(np.pad(moves, ((0, 0), (1, 0), (0, 0)))).float().flatten(0, 1)


def _features(
    model: Classifier, images: Tensor, classes: np.ndarray, moves: Tensor, progress: Progress
) -> np.ndarray:
    """The followed features of every image after every move [B, PASSES, F]."""
    sources, found = np.repeat(np.arange(len(images)), PASSES), []
    for rows in batches(model, len(sources)):
        features = array(moved_features(model, images[sources[rows]], moves[rows]))
        if features.ndim == 3:
            features = features[np.arange(len(features)), classes[sources[rows]]]
        found.append(features)
        if progress:
            progress(len(features))
    return np.concatenate(found).astype(np.float64).reshape(len(images), PASSES, -1)


def moved_features(model: Classifier, images: Tensor, moves: Tensor) -> Tensor:
    """The features of one batch after its moves [B, 3], on the model's device."""
    images, (first, second, third) = for_model(model, images), moves.unbind(1)
    with evaluating(model):
        if model.config.dims == 1:
            gain = (1 + third * _GAIN_A_STEP).to(images)[:, None, None]
            images = gain * warp(images, scale=1 + first * _STRETCH_A_STEP, right=second)
        else:
            images = warp(images, rotation=first * _DEGREES_A_STEP, right=second, down=third)
        return model.trace(images, couplings=False).features


def _projected(features: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
    if features.shape[-1] <= size:
        return features
    return features @ np.linalg.qr(random.standard_normal((features.shape[-1], size))).Q
