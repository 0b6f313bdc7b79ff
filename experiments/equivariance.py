"""Prints the equivariance tables of docs/analysis.md as Markdown.

python experiments/equivariance.py runs/ar-capsnet runs/capsnet runs/cnn --data mnist
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from figures import table

from torchcaps import TorchcapsError
from torchcaps.analysis import Equivariance, chance_ratios, measure_equivariance, untrained
from torchcaps.checkpoint import load, read_run
from torchcaps.data import load_data

_PAIRS = ("anticlockwise, clockwise", "right, left", "down, up")


def measure(runs: Sequence[Path], source: str, count: int, seed: int) -> dict[str, Equivariance]:
    """Each capsule network, its untrained twin, and each CNN at every capsule size."""
    records = [read_run(run) for run in runs]
    sizes = sorted({r.options["capsule_size"] for r in records if "capsule_size" in r.options})
    results = {}
    for record in records:
        data = load_data(
            source,
            class_names=record.class_names,
            preprocessing=record.preprocessing,
            multi_label=record.multi_label,
        )
        split, _ = data.for_evaluation()
        rows = np.random.default_rng(seed).permutation(len(split))[:count]
        images, labels = split.images(rows), split.labels[rows]
        model, name = load(record.path, device="auto"), record.path.resolve().name
        if sum(other.path.resolve().name == name for other in records) > 1:
            name = str(record.path)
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


def ratio_table(results: dict[str, Equivariance], seed: int) -> str:
    rows = []
    for name, moved in results.items():
        families = np.nanmean(moved.ratios, axis=0)
        ratios = [*families, np.nanmean(moved.ratios), np.nanmean(moved.unrelated_ratios)]
        rows.append([name, moved.vectors.shape[-1], *(f"{ratio:.3f}" for ratio in ratios)])
    for size in sorted({moved.vectors.shape[-1] for moved in results.values()}):
        chance = chance_ratios(size, seed=seed)
        for name, key in (("random walk", "random_walk"), ("independent vectors", "independent")):
            rows.append([name, size, *[""] * len(families), f"{chance[key]:.3f}", ""])
    return table(["relative ratio", "D", *moved.families, "mean", "unrelated transforms"], rows)


def cosine_table(results: dict[str, Equivariance]) -> str:
    def summary(cosines: np.ndarray) -> list[str]:
        known = cosines[~np.isnan(cosines)]
        return [f"{known.mean():+.2f}".replace("-", "−"), f"{(known > 0).mean():.0%}"]

    rows = [
        [
            name,
            pair,
            *summary(moved.unoriented_cosines[:, axis]),
            *summary(moved.cosines[:, axis]),
            *summary(moved.step_cosines[:, axis, 0]),
        ]
        for name, moved in results.items()
        for axis, pair in enumerate(_PAIRS)
    ]
    kinds = ("SVD's signs", "oriented", "first step only")
    columns = [column for kind in kinds for column in (f"{kind}: mean", "positive")]
    return table(["cosine", "between", *columns], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Prints the equivariance tables as Markdown.")
    parser.add_argument("runs", nargs="+", type=Path, help="run folders")
    parser.add_argument("--data", required=True, help="a path or a built-in name")
    parser.add_argument("--images", type=int, default=1000, help="how many to draw from its tests")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.images < 1:
        parser.error("--images must be at least 1")
    try:
        results = measure(arguments.runs, arguments.data, arguments.images, arguments.seed)
    except TorchcapsError as error:
        parser.exit(1, f"{error}\n")
    count = len(next(iter(results.values())).classes)
    print(f"Means over {count:,} images, drawn with seed {arguments.seed}.")
    print("", ratio_table(results, arguments.seed), "", cosine_table(results), sep="\n")


if __name__ == "__main__":
    main()
