"""Both heads on a frozen DINOv2: accuracy, two objects in a frame, evidence and "none of these".

    python experiments/photographs.py heads routings --trashnet FOLDER --others eth80.npz

`heads` scores the test split. `routings` scores the validation split alone, as the default routing
was chosen from it.
"""

import argparse
import hashlib
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import figures
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch import Tensor

from torchcaps import load, nn
from torchcaps.analysis import trace_evidence
from torchcaps.comparison import compare
from torchcaps.data import Data, Split, load_data
from torchcaps.models import Classifier
from torchcaps.training import info

BACKBONE = "facebook/dinov2-small"
COUNT = 400  # Of pairs in each layout, and of other pictures.
LAYOUTS = {"side_by_side": 3, "one_above": 2}  # The axis along which the two are joined.
ROWS = {
    "heads": ["pooled-head", "capsule-head"],
    "routings": ["pooled-head", *(("capsule-head", {"routing": n}) for n in nn.list_routings())],
}


class Remembered(torch.nn.Module):
    """The frozen backbone that all runs share, which encodes each picture once."""

    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder, self.known = encoder, {}

    def forward(self, images: Tensor) -> Tensor:
        keys = [hashlib.sha256(image.detach().numpy().tobytes()).digest() for image in images]
        if new := [index for index, key in enumerate(keys) if key not in self.known]:
            with torch.inference_mode(False), torch.no_grad():
                found = self.encoder(images[new].clone())
            self.known |= {keys[index]: each for index, each in zip(new, found, strict=True)}
        return torch.stack([self.known[key] for key in keys])


def pairs(split: Split, axis: int) -> tuple[Tensor, Tensor]:
    """Two photographs of different classes, squeezed into one frame; and their classes [N, 2]."""
    rows = torch.randint(len(split), (4 * COUNT, 2), generator=torch.Generator().manual_seed(0))
    rows = rows[split.labels[rows[:, 0]] != split.labels[rows[:, 1]]][:COUNT]
    first, second = split.images(rows[:, 0]), split.images(rows[:, 1])
    joined = torch.cat([first, second], axis)
    return F.interpolate(joined, first.shape[2:], mode="bilinear", antialias=True), split.labels[
        rows
    ]


def outputs(model: Classifier, images: Tensor, field: str) -> Tensor:
    with torch.no_grad():
        return torch.cat([getattr(model(batch), field) for batch in images.split(16)])


def two_objects(model: Classifier, images: Tensor, classes: Tensor, axis: int) -> dict[str, float]:
    named = outputs(model, images, "scores").topk(2).indices
    sides = []
    for side in (0, 1):
        maps = trace_evidence(model, images, classes[:, side]).maps
        peaks = np.unravel_index(maps.reshape(len(maps), -1).argmax(1), maps.shape[1:])[axis - 2]
        sides.append(np.mean((peaks >= maps.shape[axis - 1] / 2) == side))
    both = (named.sort().values == classes.sort().values).all(1)
    return {"both": both.float().mean().item(), "evidence": float(np.mean(sides))}


def none_of_these(model: Classifier, own: Tensor, others: Tensor) -> dict[str, float]:
    values = [outputs(model, images, "familiarity") for images in (own, others)]
    passed = [(each >= model.familiarity_threshold).float().mean().item() for each in values]
    auroc = roc_auc_score([1] * len(own) + [0] * len(others), torch.cat(values))
    return {"auroc": float(auroc), "own_familiar": passed[0], "others_familiar": passed[1]}


def other_pictures(path: Path, data: Data) -> Tensor:
    images = np.load(path)["images"]
    chosen = images[np.random.default_rng(0).permutation(len(images))[:COUNT]]
    return torch.stack([data.preprocessing(Image.fromarray(image)) for image in chosen])


def measure(name: str, data: Data, given: argparse.Namespace, backbone: list[Remembered]) -> None:
    if name == "routings":
        data = replace(data, test=data.validation)
    result = compare(
        ROWS[name],
        data,
        out=given.runs / name,
        seeds=given.seeds,
        metric="accuracy",
        backbone=BACKBONE,
    )
    frames = {layout: pairs(data.test, axis) for layout, axis in LAYOUTS.items()}
    others = other_pictures(given.others, data) if name == "heads" else None
    for row in result["rows"]:
        seeds: list[dict[str, Any]] = []
        for run in row["runs"]:
            model = load(run["path"]).eval()
            backbone[:] = backbone or [Remembered(model.encoder)]
            model.encoder = backbone[0]
            seeds.append({"accuracy": run["accuracy"]})
            for layout, axis in LAYOUTS.items():
                found = two_objects(model, *frames[layout], axis)
                seeds[-1] |= {f"{layout}_{key}": value for key, value in found.items()}
            if others is not None:
                seeds[-1] |= none_of_these(model, data.test.images(slice(None)), others)
        means = {key: fmean(seed[key] for seed in seeds) for key in seeds[0]}
        kept = {key: row[key] for key in ("accuracy_interval", "difference_interval", "seconds")}
        machine = {"hardware": info()["processor"], "precision": info()["precision"]}
        title = f"{name}/{row['model']}"
        figures.record(given, title, means | kept | machine | {"seeds": seeds})
        print(title, means, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=ROWS)
    parser.add_argument("--trashnet", type=Path, required=True, help="with train, val and test")
    parser.add_argument("--others", type=Path, help="an NPZ file of unrelated `images`")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--runs", type=Path, default=Path("runs", "photographs"))
    figures.declare_flags(parser, "photographs")
    given = parser.parse_args()
    if "heads" in given.names and given.others is None:
        parser.error("heads needs --others")
    data, backbone = load_data(given.trashnet), []
    for name in given.names:
        measure(name, data, given, backbone)


if __name__ == "__main__":
    main()
