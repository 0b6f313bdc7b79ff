"""Trains on clean digits, and asks whether routing filters out pixel noise and stray strokes.

    python experiments/clutter.py --data mnist

The results go to experiments/results/clutter.json.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import figures
import numpy as np
import torch
import trials
from torch import Tensor

from torchcaps import load
from torchcaps.analysis import trace_routing
from torchcaps.analysis.robustness import distort
from torchcaps.analysis.routing import evenness
from torchcaps.comparison.design import make_design
from torchcaps.models import Classifier
from torchcaps.models.base import evaluating
from torchcaps.nn import record_couplings

ROWS = {
    "capsnet-1": ("capsnet", {"iterations": 1}),
    "capsnet-3": ("capsnet", {"iterations": 3}),
    "sharp-1": ("capsnet-small", {"iterations": 1}),
    "sharp-3": ("capsnet-small", {"iterations": 3, "sharpness": 30}),
    "cnn": "cnn",
}
UNROUTED = {"capsnet-3": "capsnet-1", "sharp-3": "sharp-1"}  # Each routed row's control.
SEEDS, MINUTES = 3, 3
NOISE, STROKES = (0.2, 0.4, 0.6), (2, 4, 8)
TRACED = 1000  # The images whose couplings are read.
_STROKE_LENGTH, _PEN_RADIUS = 6, 1


def with_strokes(images: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Straight strokes as thick as a digit's, each anywhere and at any angle."""
    size = torch.tensor(images.shape[2:])
    pixels = torch.stack(torch.meshgrid(*map(torch.arange, size), indexing="ij"), -1)
    for _ in range(count):
        draws = torch.rand(len(images), 1, 1, 1, 3, generator=generator)
        offset, angle = pixels - draws[..., :2] * (size - 1), draws[..., 2:] * torch.pi
        direction = torch.cat([angle.sin(), angle.cos()], -1)
        along = (offset * direction).sum(-1, keepdim=True)
        along = along.clamp(-_STROKE_LENGTH / 2, _STROKE_LENGTH / 2)
        distance = (offset - along * direction).norm(dim=-1)
        images = images.maximum((_PEN_RADIUS + 0.5 - distance).clamp(0, 1))
    return images


def conditions(clean: Tensor) -> Iterator[tuple[str, Tensor]]:
    yield "clean", clean
    for amount in NOISE:
        yield (
            f"noise {amount}",
            distort(clean, "noise", amount, 0, torch.Generator().manual_seed(0)),
        )
    for count in STROKES:
        yield f"strokes {count}", with_strokes(clean, count, torch.Generator().manual_seed(0))


def routed(model: Classifier, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Primary capsules [B, I, K]; and their couplings to, and evidence for, the true class."""
    maps: list[Tensor] = []
    hook = model.primary.register_forward_hook(lambda _, __, u: maps.append(u))
    with hook, evaluating(model), record_couplings(model) as records:
        model(images)
    couplings, evidence = (
        each.flatten(1, -2)[range(len(labels)), :, labels]
        for each in (records[-1].values[-1], records[-1].evidence)
    )
    return maps[0].flatten(1, -2), couplings, evidence


def shares(model: Classifier, clean: Tensor, spoilt: Tensor, labels: Tensor) -> dict[str, float]:
    """What falls on the quarter of the primary capsules that the clutter moved furthest."""
    before, *was = routed(model, clean, labels)
    after, *now = routed(model, spoilt, labels)
    moved = (after - before).norm(dim=2)
    chosen = moved.topk(moved.shape[1] // 4).indices

    def share(weights: Tensor) -> float:
        return (weights.abs().gather(1, chosen).sum(1) / weights.abs().sum(1)).mean().item()

    keys = "couplings_clean", "evidence_clean", "couplings", "evidence"
    return dict(zip(keys, map(share, [*was, *now]), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="mnist", help="a copy of MNIST")
    parser.add_argument("--runs", type=Path, default=Path("runs", "clutter"))
    figures.declare_flags(parser, "clutter")
    given = parser.parse_args()
    rows = trials.compare_all(ROWS, given.data, given.runs, seeds=SEEDS, minutes=MINUTES)
    design = make_design(given.data, {}, list(range(SEEDS)), None)
    clean, labels = design.cases.images(slice(None)), design.cases.labels
    spoilt, hits = dict(conditions(clean)), {}
    for name, row in rows.items():
        models, result = [load(run["path"]) for run in row["runs"]], trials.cost(row)
        if name != "cnn":
            traces = [trace_routing(model, clean[:TRACED]) for model in models]
            result["evenness"] = fmean(evenness(trace)[-1] for trace in traces)
        for condition, images in spoilt.items():
            hits[name, condition] = np.stack([trials.hits(m, images, labels) for m in models])
            control = hits.get((UNROUTED.get(name), condition))
            result[condition] = trials.paired(hits[name, condition], control, design)
            if name != "cnn" and condition != "clean":
                found = [
                    shares(m, clean[:TRACED], images[:TRACED], labels[:TRACED]) for m in models
                ]
                result[condition] |= {key: fmean(each[key] for each in found) for key in found[0]}
        figures.record(given, name, result)
        print(name, result, flush=True)


if __name__ == "__main__":
    main()
