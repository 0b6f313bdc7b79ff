"""Prints the equivariance tables as Markdown, and records their figures if asked to.

python experiments/equivariance.py runs/ar-capsnet runs/capsnet runs/cnn --data mnist
"""

import argparse
import json
import os
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import figures
import numpy as np

from torchcaps import TorchcapsError
from torchcaps.analysis import Equivariance, chance_ratios, measure_equivariance, untrained
from torchcaps.checkpoint import load, read_run
from torchcaps.data import load_data

_PAIRS = ("anticlockwise, clockwise", "right, left", "down, up")
Summaries = dict[str, dict[str, Any]]


def measure(
    runs: Sequence[Path], source: str, count: int, seed: int, root: Path | None
) -> dict[str, Equivariance]:
    """Each capsule network, its untrained twin, and each CNN at every capsule size."""
    records = [read_run(run) for run in runs]
    sizes = sorted({r.options["capsule_size"] for r in records if "capsule_size" in r.options})
    folders = [record.path.resolve() for record in records]
    root = root.resolve() if root else Path(os.path.commonpath([f.parent for f in folders]))
    results = {}
    for record, folder in zip(records, folders, strict=True):
        data = load_data(
            source,
            class_names=record.class_names,
            preprocessing=record.preprocessing,
            multi_label=record.multi_label,
        )
        split, _ = data.for_evaluation()
        rows = np.random.default_rng(seed).permutation(len(split))[:count]
        images, labels = split.images(rows), split.labels[rows]
        model = load(record.path, device="auto")
        name = Path(os.path.relpath(folder, root)).as_posix()
        if "capsule_size" in record.options:
            cases = {
                name: (model, None),
                f"{name}, untrained": (untrained(model, seed=seed), None),
            }
        else:
            cases = {f"{name}, projected to {size}": (model, size) for size in sizes or [16]}
        for title, (network, size) in cases.items():
            results[title] = measure_equivariance(network, images, labels, size=size, seed=seed)
    return results


def summary(moved: Equivariance, seed: int) -> dict[str, Any]:
    """The figures of one network; each cosine as its mean and its positive share, by axis."""

    def by_axis(cosines: np.ndarray) -> list[list[float]]:
        known = [column[~np.isnan(column)] for column in cosines.T]
        return [[float(column.mean()), float((column > 0).mean())] for column in known]

    size = moved.vectors.shape[-1]
    found = {
        "images": len(moved.classes),
        "size": size,
        "ratios": dict(zip(moved.families, np.nanmean(moved.ratios, 0).tolist(), strict=True)),
        "mean": float(np.nanmean(moved.ratios)),
        "unrelated": float(np.nanmean(moved.unrelated_ratios)),
        "chance": chance_ratios(size, seed=seed),
        "cosines": {
            "SVD's signs": by_axis(moved.unoriented_cosines),
            "oriented": by_axis(moved.cosines),
            "first step only": by_axis(moved.step_cosines[:, :, 0]),
        },
    }
    return json.loads(json.dumps(found), parse_float=lambda text: round(float(text), 4))


def ratio_table(results: Summaries) -> str:
    rows = []
    for name, each in results.items():
        ratios = [*each["ratios"].values(), each["mean"], each["unrelated"]]
        rows.append([name, each["size"], *(f"{ratio:.3f}" for ratio in ratios)])
    families = list(each["ratios"])
    for size, chance in sorted({r["size"]: r["chance"] for r in results.values()}.items()):
        for name, key in (("random walk", "random_walk"), ("independent vectors", "independent")):
            rows.append([name, size, *[""] * len(families), f"{chance[key]:.3f}", ""])
    return figures.table(["relative ratio", "D", *families, "mean", "unrelated transforms"], rows)


def cosine_table(results: Summaries) -> str:
    rows = []
    for name, each in results.items():
        for pair, *kinds in zip(_PAIRS, *each["cosines"].values(), strict=True):
            cells = [(f"{mean:+.2f}".replace("-", "−"), f"{share:.0%}") for mean, share in kinds]
            rows.append([name, pair, *chain(*cells)])
    columns = chain(*((f"{kind}: mean", "positive") for kind in each["cosines"]))
    return figures.table(["cosine", "between", *columns], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Prints the equivariance tables as Markdown.")
    parser.add_argument("runs", nargs="+", type=Path, help="run folders")
    parser.add_argument("--data", required=True, help="a path or a built-in name")
    parser.add_argument("--images", type=int, default=1000, help="how many to draw from its tests")
    parser.add_argument("--seed", type=int, default=0)
    figures.declare_flags(parser, None)
    parser.add_argument("--root", type=Path, help="runs are named by their path from this folder")
    arguments = parser.parse_args()
    if arguments.images < 1:
        parser.error("--images must be at least 1")
    try:
        measured = measure(
            arguments.runs, arguments.data, arguments.images, arguments.seed, arguments.root
        )
    except TorchcapsError as error:
        parser.exit(1, f"{error}\n")
    results = {name: summary(moved, arguments.seed) for name, moved in measured.items()}
    if arguments.results:
        for name, result in results.items():
            figures.record(arguments, name, result)
    count = next(iter(results.values()))["images"]
    print(f"Means over {count:,} images, drawn with seed {arguments.seed}.")
    print("", ratio_table(results), "", cosine_table(results), sep="\n")


if __name__ == "__main__":
    main()
