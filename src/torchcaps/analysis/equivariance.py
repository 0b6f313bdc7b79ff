"""Whether a capsule moves along one line as its image shifts or turns."""

from dataclasses import asdict, dataclass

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
from torchcaps.errors import TorchcapsError
from torchcaps.models import Classifier, create_model

# The two signs of each axis, in turn.
FAMILIES = ("anticlockwise", "clockwise", "right", "left", "down", "up")
AXES = ("rotation", "x", "y")
STEPS = 5
PASSES = 1 + (len(FAMILIES) + 1) * STEPS  # For each image; the extra family is the unrelated one.
DEFAULT_SIZE = 16  # CapsNet's, for a network without capsules.
_DEGREES_A_STEP = 5.0
_ROUNDING = 1e-5  # A smaller relative difference is noise, and has no direction.


@dataclass(frozen=True, kw_only=True, eq=False)
class Equivariance:
    """How the features of B images moved. A figure is NaN where they did not move at all.

    Attributes:
        families: The six families' names: the two signs of rotation, of x and of y.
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
    AR CapsNet's capsule is read before its tanh, and a CNN's last hidden layer stands in for one.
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
    features = _projected(features, size or capsule_size(model) or DEFAULT_SIZE, random)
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
        families=FAMILIES,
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
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        fresh = create_model(model.name, **asdict(model.config))
    fresh.class_names, fresh.preprocess = list(model.class_names), model.preprocess
    return fresh.to(next(model.parameters())).eval()


def capsule_size(model: Classifier) -> int | None:
    """D, or None for a network without capsules."""
    return getattr(model.config, "capsule_size", None)


def _moves(count: int, random: np.random.Generator) -> Tensor:
    """Steps of rotation, right and down [B, PASSES, 3]: none, each family, then unrelated ones."""
    directions = np.empty((count, len(FAMILIES) + 1, STEPS, len(AXES)))
    directions[:, :-1] = np.kron(np.eye(len(AXES)), [[1], [-1]])[:, None]
    unrelated = random.standard_normal((count, STEPS, len(AXES)))
    directions[:, -1] = unrelated / np.linalg.norm(unrelated, axis=-1, keepdims=True)
    moves = (directions * np.arange(1, STEPS + 1)[:, None]).reshape(count, -1, len(AXES))
    return torch.from_numpy(np.pad(moves, ((0, 0), (1, 0), (0, 0)))).float()


def _features(
    model: Classifier, images: Tensor, classes: np.ndarray, moves: Tensor, progress: Progress
) -> np.ndarray:
    """The followed features of every image after every move [B, PASSES, F]."""
    sources, found = np.repeat(np.arange(len(images)), PASSES), []
    with evaluating(model):
        for rows in batches(model, len(sources)):
            turn, right, down = moves.flatten(0, 1)[rows].unbind(1)
            batch = for_model(model, images[sources[rows]])
            batch = warp(batch, rotation=turn * _DEGREES_A_STEP, right=right, down=down)
            features = array(model.trace(batch).features)
            if features.ndim == 3:
                features = features[np.arange(len(batch)), classes[sources[rows]]]
            found.append(features)
            if progress:
                progress(len(batch))
    return np.concatenate(found).astype(np.float64).reshape(len(images), PASSES, -1)


def _projected(features: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
    if features.shape[-1] <= size:
        return features
    return features @ np.linalg.qr(random.standard_normal((features.shape[-1], size))).Q
