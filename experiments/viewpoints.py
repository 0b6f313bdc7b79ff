"""Trains each routing on a third of ETH-80's azimuths, and tests it on other objects from all.

    python experiments/viewpoints.py eth80-views.npz

scripts/save_eth80.py writes that file. The results go to experiments/results/viewpoints.json.
"""

import argparse
from pathlib import Path

import figures
import numpy as np
import trials

from torchcaps import load, nn
from torchcaps.comparison.design import make_design

ROWS = {"pooled-head": "pooled-head"} | {
    name: ("capsule-head", {"routing": name}) for name in nn.list_routings()
}
FOLDS, MINUTES = 5, 2
REACH = 60  # Degrees to either side of azimuth 0.

Views = tuple[np.ndarray, np.ndarray, np.ndarray]


def split_views(path: Path) -> dict[str, Views]:
    """The images, classes and objects of the familiar views and of the new ones."""
    with np.load(path) as arrays:
        images, labels, azimuth = arrays["images"], arrays["labels"], arrays["azimuth"]
        objects = np.char.add(labels.astype(str), np.char.mod("-%d", arrays["instance"]))
        has_azimuth = arrays["polar_angle"] > 0  # The view from above has none.
    near = np.minimum(azimuth, 360 - azimuth) <= REACH
    parts = {"familiar": near & has_azimuth, "new": ~near & has_azimuth}
    return {name: (images[rows], labels[rows], objects[rows]) for name, rows in parts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=Path, default=Path("runs", "viewpoints"))
    figures.declare_flags(parser, "viewpoints")
    given = parser.parse_args()
    views = split_views(given.data)
    design = make_design(views["new"], {}, [0], FOLDS)
    folds = make_design(views["familiar"], {}, [0], FOLDS).trials
    for trained, scored in zip(folds, design.trials, strict=True):
        assert set(trained.data.test.groups) == set(scored.data.test.groups)

    rows = trials.compare_all(ROWS, views["familiar"], given.runs, folds=FOLDS, minutes=MINUTES)
    hits = {name: np.zeros((1, len(design.cases))) for name in ROWS}
    for name, row in rows.items():
        for run, fold in zip(row["runs"], design.trials, strict=True):
            test = fold.data.test
            hits[name][0, fold.rows] = trials.hits(load(run["path"]), test, test.labels)
        familiar = {key: row[key] for key in trials.PAIRED}
        new = trials.paired(
            hits[name], None if name == "pooled-head" else hits["pooled-head"], design
        )
        figures.record(given, name, trials.cost(row) | {"familiar": familiar, "new": new})
        print(name, familiar, new, flush=True)


if __name__ == "__main__":
    main()
