"""Draws the README's picture: one digit's couplings and perturbations in both papers' networks.

It trains a narrow CapsNet and a narrow AR CapsNet on the digits that ship with the package.
"""

import argparse
import io
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure, SubFigure
from PIL import Image
from torch import Tensor

from torchcaps import analysis, capsule_loss, create_model
from torchcaps.data import Split, load_data
from torchcaps.models import Classifier

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "papers.png"
DIGIT, ELEMENTS = 3, 3


class Network(NamedTuple):
    title: str
    options: dict[str, Any]
    epochs: int


NETWORKS = {
    "capsnet": Network("CapsNet\ndynamic routing", {"stem_channels": 32, "channels": 4}, 32),
    "ar-capsnet": Network(
        "AR CapsNet\nattention routing",
        {"stem_channels": 16, "channels": 4, "primary_size": 8, "capsule_size": 16, "dropout": 0},
        18,
    ),
}


def trained(name: str, split: Split, epochs: int) -> Classifier:
    torch.manual_seed(0)
    model = create_model(name, decoder_hidden=(256, 512), **NETWORKS[name].options)
    images, labels = split.images(slice(None)), split.labels
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(images)).split(32)]
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=len(batches))
    for rows in batches:
        x, y = images[rows], labels[rows]
        # Far above the papers' weights, so that the decoder learns to draw in so short a run.
        loss = capsule_loss(model(x, y), x, y, reconstruction_weight=0.02)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return model.eval().requires_grad_(False)


def typical(images: Tensor) -> Tensor:
    """The image nearest to their mean, so that no network's output has a say in the choice."""
    return images[(images - images.mean(0)).flatten(1).norm(dim=1).argmin()]


def draw_couplings(panel: SubFigure, model: Classifier, digit: Tensor) -> None:
    routing = analysis.trace_routing(model, digit[None])
    if routing.kind == "dynamic":
        maps, even = routing.maps[-1][0].transpose(2, 0, 1).reshape(2, 5, 6, 6), 1 / 10
        grid = panel.subplots(2, 5)
        for label, axes in enumerate(grid.flat):
            axes.set_title(f"class {label}", fontsize=10, weight="bold" if label == DIGIT else None)
        panel.suptitle("Couplings: the share that each position sends to each class", size=11)
    else:
        maps = routing.maps[0][0].transpose(2, 3, 0, 1)[:2]
        grid, even = panel.subplots(*maps.shape[:2]), 1 / maps.shape[1]
        for (output, source), axes in np.ndenumerate(grid):
            axes.set_title(f"input {source}", fontsize=10)
            axes.set_ylabel("" if source else f"output {output}", fontsize=10)
        panel.suptitle("Couplings: each output's attention to each input channel", size=11)
    scale = CenteredNorm(even)
    scale.autoscale(maps)
    for place, axes in np.ndenumerate(grid):
        shown = axes.imshow(maps[place], cmap="RdBu_r", norm=scale)
        axes.set(xticks=[], yticks=[])
    bar = panel.colorbar(shown, ax=grid, shrink=0.85, aspect=14, pad=0.03)
    bar.ax.set_ylim(maps.min(), maps.max())


def draw_perturbations(panel: SubFigure, model: Classifier, digit: Tensor) -> None:
    offsets = np.linspace(-0.3, 0.3, 7) * model.longest_capsule
    moved = analysis.perturb(model, digit, offsets=offsets.tolist())
    elements = np.argsort(-moved.changes.mean(axis=1))[:ELEMENTS]
    axes = panel.subplots()
    tiles = np.block([list(row) for row in moved.pictures[elements, :, 0]])
    axes.imshow(tiles, cmap="gray", vmin=0, vmax=1)
    side = digit.shape[-1]
    names = [f"{offset:+.1f}".replace("-", "−") if offset else "0" for offset in offsets.round(6)]
    axes.set_xticks(side * (np.arange(len(offsets)) + 0.5), names)
    axes.set_yticks(side * (np.arange(ELEMENTS) + 0.5), [f"element {each}" for each in elements])
    axes.tick_params(length=0, labelsize=10)
    panel.suptitle("Perturbations: one element of the class capsule, moved", size=11)


def draw(models: dict[str, Classifier], digit: Tensor, picture: Path) -> None:
    figure = Figure((12.4, 5.6), layout="constrained")
    rows = figure.subfigures(len(models), 3, width_ratios=(1.9, 5.3, 5.2), hspace=0.08, wspace=0.03)
    for (name, model), (left, middle, right) in zip(models.items(), rows, strict=True):
        axes = left.subplots()
        axes.imshow(digit[0].numpy(), cmap="gray")
        axes.set(xticks=[], yticks=[], xlabel="input")
        left.suptitle(NETWORKS[name].title, size=12, weight="bold")
        draw_couplings(middle, model, digit)
        draw_perturbations(right, model, digit)
    full = io.BytesIO()
    figure.savefig(full, dpi=110, bbox_inches="tight")
    small = Image.open(full).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    small.save(picture, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=PICTURE, help="the PNG file to write")
    picture, data = parser.parse_args().out, load_data("mnist-sample")
    models = {name: trained(name, data.train, each.epochs) for name, each in NETWORKS.items()}
    images, labels = data.test.images(slice(None)), data.test.labels
    draw(models, typical(images[labels == DIGIT]), picture)


if __name__ == "__main__":
    main()
