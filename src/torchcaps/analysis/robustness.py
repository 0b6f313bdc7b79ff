"""How accuracy falls as images are distorted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchcaps.analysis.inference import Progress, batches, for_model, present_classes
from torchcaps.analysis.mistakes import answers
from torchcaps.analysis.transforms import warp
from torchcaps.devices import host_by_default
from torchcaps.errors import TorchcapsError
from torchcaps.inference.scoring import finite, forward_batches
from torchcaps.models import Classifier
from torchcaps.tasks import task_of

UNCHANGED = {"rotation": 0.0, "shift": 0.0, "scale": 1.0, "shear": 0.0, "gain": 1.0, "noise": 0.0}
_FOR_IMAGES: dict[str, Sequence[float]] = {
    "rotation": (-60, -45, -30, -15, 0, 15, 30, 45, 60),
    "shift": (0, 1 / 14, 3 / 28, 1 / 7, 3 / 14, 2 / 7),  # 2, 3, 4, 6 and 8 pixels of 28.
    "scale": (0.5, 0.65, 0.8, 1, 1.2, 1.4, 1.6),
    "shear": (-0.9, -0.6, -0.3, 0, 0.3, 0.6, 0.9),
    "noise": (0, 0.1, 0.2, 0.3, 0.45, 0.6),
}
_FOR_SIGNALS: dict[str, Sequence[float]] = {
    "shift": (0, 0.02, 0.05, 0.1, 0.2, 0.3),
    "scale": (0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.4),
    "gain": (0.25, 0.5, 0.75, 1, 1.5, 2, 3),
    "noise": (0, 0.1, 0.2, 0.4, 0.7, 1),
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Robustness:
    """Accuracy under each distortion, on the same images.

    Attributes:
        count: The number of images.
        amounts: For each distortion's name, the amounts that were tried.
        accuracy: For each distortion's name, the share of right answers at each amount.
    """

    count: int
    amounts: dict[str, np.ndarray]
    accuracy: dict[str, np.ndarray]


@host_by_default()
def measure_robustness(
    model: Classifier,
    images: Tensor,
    labels: Tensor,
    *,
    amounts: Mapping[str, Sequence[float]] | None = None,
    seed: int = 0,
    progress: Progress = None,
) -> Robustness:
    """Measures accuracy against rotation, shift, scale, shear and pixel noise, one at a time.

    With the default amounts it costs 31 forward passes for each image. A volume moves within its
    slices. A signal has shift, scale (in time), gain and noise, at 23 passes, and is not clipped.

    Args:
        model: Any network of `create_model` or `load`.
        images: [B, C, H, W] in 0..1.
        labels: Class indices [B], or multi-hot [B, J], which are judged as in `find_mistakes`.
        amounts: What to try, under any of these names. "rotation": degrees anticlockwise.
            "shift": a share of the image's side, rounded to whole pixels; the images go right,
            down, left and up in turn. "scale": a factor. "shear": how far a row slides for each
            row from the centre. "noise": the standard deviation of Gaussian noise, after which
            pixels are clipped to 0..1. "gain": a factor on a signal's values.
        seed: Decides the noise.
        progress: Called with the number of forward passes after each batch.

    Examples:
        >>> from torchcaps import create_model
        >>> model = create_model("capsnet", stem_channels=8, channels=2)
        >>> images, labels = torch.rand(2, 1, 28, 28), torch.tensor([3, 7])
        >>> curves = measure_robustness(model, images, labels, amounts={"rotation": [0, 90]})
        >>> curves.accuracy["rotation"].shape
        (2,)
    """
    present = present_classes(model, images, labels)
    tried, task = _checked(amounts, default_amounts(model)), task_of(labels)
    known: dict[tuple[str, float] | None, float] = {}

    def accuracy(name: str, amount: float) -> float:
        key = None if amount == UNCHANGED[name] else (name, amount)
        if key not in known:
            generator, scores = torch.Generator().manual_seed(seed), []
            parts = ((for_model(model, images[r]), r.start) for r in batches(model, len(images)))
            changed = ((distort(x, *key, at, generator) if key else x, at) for x, at in parts)
            for out, batch, _ in forward_batches(model, changed):
                scores.append(finite(out.scores).numpy())
                if progress:
                    progress(len(batch))
            given = answers(np.concatenate(scores), task)
            known[key] = float((given == present).all(axis=1).mean())
        return known[key]

    curves = {name: np.array([accuracy(name, x) for x in row]) for name, row in tried.items()}
    return Robustness(count=len(images), amounts=tried, accuracy=curves)


def default_amounts(model: Classifier) -> dict[str, Sequence[float]]:
    return _FOR_SIGNALS if model.config.dims == 1 else _FOR_IMAGES


def coarse_amounts(model: Classifier) -> dict[str, Sequence[float]]:
    """Two of each distortion's default amounts, and none of it."""
    coarse: dict[str, Sequence[float]] = {}
    for name, row in default_amounts(model).items():
        at = row.index(UNCHANGED[name])
        coarse[name] = [row[at + step] for step in ((-2, 0, 2) if at else (0, 1, 3))]
    return coarse


def passes(amounts: Mapping[str, Sequence[float]]) -> int:
    """The forward passes for each image, if every row has the amount that changes nothing."""
    return 1 + sum(len(row) - 1 for row in amounts.values())


def _checked(
    amounts: Mapping[str, Sequence[float]] | None, usual: Mapping[str, Sequence[float]]
) -> dict[str, np.ndarray]:
    chosen = usual if amounts is None else amounts
    rows = {name: np.array(row, dtype=np.float64) for name, row in chosen.items()}
    for name, row in rows.items():
        if name not in usual:
            raise TorchcapsError(f"amounts: expected {', '.join(usual)}, received {name!r}")
        if row.ndim != 1 or not np.isfinite(row).all():
            raise TorchcapsError(f"amounts: {name} must be a row of numbers, not {row.tolist()}")
        if name == "scale" and (row <= 0).any():
            raise TorchcapsError(f"amounts: a scale must be above 0, not {row.min():g}")
    return rows


def distort(
    images: Tensor, name: str, amount: float, start: int, generator: torch.Generator
) -> Tensor:
    """A batch, whose first image has the number `start`, under one distortion."""
    are_signals = images.dim() == 3
    if name == "gain":
        return images * float(amount)
    if name == "noise":
        noisy = images + float(amount) * torch.randn(images.shape, generator=generator).to(images)
        return noisy if are_signals else noisy.clamp(images.clamp(max=0), images.clamp(min=1))
    if name == "shift":
        turns = (start + torch.arange(len(images))) % 4
        right, down = torch.tensor([[1, 0, -1, 0], [0, 1, 0, -1]])[:, turns]
        high, wide = (round(amount * side) for side in images.shape[-2:])
        if are_signals:
            return warp(images, right=(right + down) * wide)
        return warp(images, right=right * wide, down=down * high)
    return warp(images, **{name: amount})
