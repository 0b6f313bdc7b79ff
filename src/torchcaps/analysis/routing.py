"""Where routing sends each capsule, and how far it departs from an even split."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchcaps.analysis.inference import array, batches, check_images, evaluating, for_model
from torchcaps.errors import TorchcapsError
from torchcaps.models import Classifier


@dataclass(frozen=True, kw_only=True, eq=False)
class Routing:
    """The couplings of B images at each of S stages: CapsNet's iterations or AR CapsNet's layers.

    Attributes:
        kind: "dynamic" or "attention".
        scores: The class scores [B, J].
        maps: One array for each stage. Dynamic: [B, H, W, J], the share that the primary capsules
            at a position send to each class, averaged over their channels. Attention:
            [B, H, W, N, M], the weight that output n gives input channel m; H = W = 1 in the last.
        entropy: The mean entropy of the stage's softmaxes, in nats [B, S].
        largest: The largest single coupling [B, S], which shows a few decided capsules among many
            idle ones.
        choices: The entries of each stage's softmax [S], leaky routing's extra one included.
            Even couplings are 1 / choices and have entropy log(choices).
    """

    kind: str
    scores: np.ndarray
    maps: tuple[np.ndarray, ...]
    entropy: np.ndarray
    largest: np.ndarray
    choices: np.ndarray


def trace_routing(model: Classifier, images: Tensor) -> Routing:
    """Maps the couplings of images [B, C, H, W], and measures their entropy −Σ c · log c.

    Examples:
        >>> from torchcaps import create_model
        >>> model = create_model("capsnet", stem_channels=8, channels=2)
        >>> routing = trace_routing(model, torch.rand(2, 1, 28, 28))
        >>> len(routing.maps), routing.maps[0].shape, round(float(routing.entropy[0, 0]), 3)
        (3, (2, 6, 6, 10), 2.303)
    """
    check_images(model, images)
    leaky = bool(getattr(model.config, "leaky", False))
    scores, maps, entropy, largest = [], [], [], []
    with evaluating(model):
        for rows in batches(model, len(images)):
            trace = model.trace(for_model(model, images[rows]))
            if not trace.couplings:
                raise TorchcapsError(f"a {model.name} has no capsules, and so no routing")
            dynamic = trace.couplings[0].dim() == 6
            stages = trace.couplings[0].unbind() if dynamic else trace.couplings
            scores.append(array(trace.output.scores))
            maps.append([array(c.mean(3) if dynamic else c) for c in stages])
            entropy.append(np.stack([array(_entropy(c, leaky)) for c in stages], axis=1))
            largest.append(np.stack([array(c.flatten(1).amax(1)) for c in stages], axis=1))
    choices = np.array([c.shape[-1] + leaky for c in stages])
    return Routing(
        kind="dynamic" if dynamic else "attention",
        scores=np.concatenate(scores),
        maps=tuple(np.concatenate(stage) for stage in zip(*maps, strict=True)),
        entropy=np.concatenate(entropy),
        largest=np.concatenate(largest),
        choices=choices,
    )


def evenness(routing: Routing) -> list[float]:
    """Each stage's mean entropy as a share of the most that it could be."""
    pairs = zip(routing.entropy.mean(axis=0).tolist(), routing.choices.tolist(), strict=True)
    return [min(1.0, nats / math.log(choices)) if choices > 1 else 1.0 for nats, choices in pairs]


def _entropy(couplings: Tensor, leaky: bool) -> Tensor:
    couplings = couplings.float()
    nats = torch.special.entr(couplings).sum(-1)
    if leaky:
        nats = nats + torch.special.entr((1 - couplings.sum(-1)).clamp(min=0))
    return nats.flatten(1).mean(1)
