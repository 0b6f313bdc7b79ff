"""Where routing sends each capsule, and how far it departs from an even split."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcaps.analysis.inference import array, check_images, outputs
from torchcaps.devices import host_by_default
from torchcaps.errors import TorchcapsError
from torchcaps.models import Classifier
from torchcaps.nn import Couplings, record_couplings


@dataclass(frozen=True, kw_only=True, eq=False)
class Routing:
    """The couplings of B images at each of S stages: every iteration of every routed layer.

    Attributes:
        kind: The last layer's routing, such as "dynamic", or "attention" for AR CapsNet.
        scores: The class scores [B, J].
        maps: One array for each stage. Where the positions of a grid send to the same outputs, as
            in CapsNet: [B, *grid, J], averaged over the channels. Otherwise [B, *grid, N, M], the
            coupling of output n and input m, on the outputs' grid if they have one.
        entropy: The mean entropy of the stage's softmaxes, in nats [B, S].
        largest: The largest single coupling [B, S], which shows a few decided capsules among many
            idle ones.
        choices: The entries of each stage's softmax [S], leaky routing's extra one included.
            Even couplings are 1 / choices and have entropy log(choices).
        stages: For each, its `layer`, that layer's `kind`, its `iteration` from 1, `sums_over` as
            in `nn.Couplings`, and `by_position`, which is true for the first form of `maps`.
    """

    kind: str
    scores: np.ndarray
    maps: tuple[np.ndarray, ...]
    entropy: np.ndarray
    largest: np.ndarray
    choices: np.ndarray
    stages: tuple[dict[str, Any], ...] = ()


@host_by_default()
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
    if (routing := routing_if_any(model, images)) is None:
        raise TorchcapsError(f"this {model.name} has no routing: no layer of it gives couplings")
    return routing


def routing_if_any(model: Classifier, images: Tensor) -> Routing | None:
    scores, parts = [], []
    with record_couplings(model) as records:
        for out, batch, _ in outputs(model, images):
            # A layer that was run on tiles or frames has no couplings for an image as a whole.
            layers = [each for each in records if each.values.shape[1] == len(batch)]
            records.clear()
            if not layers:
                return None
            scores.append(array(out.scores))
            parts.append([list(map(array, stage)) for each in layers for stage in summarise(each)])
    maps, entropy, largest = (
        [np.concatenate([part[stage][field] for part in parts]) for stage in range(len(parts[0]))]
        for field in range(3)
    )
    stages = [(each, step + 1) for each in layers for step in range(len(each.values))]
    return Routing(
        kind=layers[-1].kind,
        scores=np.concatenate(scores),
        maps=tuple(maps),
        entropy=np.stack(entropy, axis=1),
        largest=np.stack(largest, axis=1),
        choices=np.array(
            [math.prod(c.values.shape[axis] for axis in c.sum_axes) + c.leaky for c, _ in stages]
        ),
        stages=tuple(
            {"layer": c.layer, "kind": c.kind, "iteration": step}
            | {"sums_over": c.sums_over, "by_position": _by_position(c)}
            for c, step in stages
        ),
    )


def summarise(layer: Couplings) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Each iteration's maps, entropy [B] and largest coupling [B], on the layer's device."""
    c = layer.values.float()
    nats = torch.special.entr(c).sum(layer.sum_axes)
    if layer.leaky:
        nats = nats + torch.special.entr((1 - c.sum(layer.sum_axes)).clamp(min=0))
    maps = c.mean(-2) if _by_position(layer) else c.mT
    return list(zip(maps, nats.flatten(2).mean(2), c.flatten(2).amax(2), strict=True))


def _by_position(layer: Couplings) -> bool:
    return layer.grid_of == "inputs" and bool(layer.grid)


def evenness(routing: Routing) -> list[float]:
    """Each stage's mean entropy as a share of the most that it could be."""
    pairs = zip(routing.entropy.mean(axis=0).tolist(), routing.choices.tolist(), strict=True)
    return [min(1.0, nats / math.log(choices)) if choices > 1 else 1.0 for nats, choices in pairs]
