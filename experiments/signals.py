"""Both heads on sets of the UCR archive, with no setting but the number of axes.

    python experiments/signals.py ECG5000 CricketX FordA

Each argument is a folder with NAME_TRAIN.tsv and NAME_TEST.tsv, or an NPZ file of both splits.
"""

import argparse
from pathlib import Path

import figures

from torchcaps.comparison import compare
from torchcaps.training import info

KEPT = ("accuracy", "accuracy_interval", "difference", "difference_interval", "seconds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--runs", type=Path, default=Path("runs", "signals"))
    figures.declare_flags(parser, "signals")
    given, found = parser.parse_args(), info()
    threads = f"{found['threads']} thread{'' if found['threads'] == 1 else 's'}"
    machine = {"hardware": f"{found['processor']}, {threads}", "precision": found["precision"]}
    for path in given.sets:
        models, out = ["pooled-head", "capsule-head"], given.runs / path.stem
        result = compare(models, path, out=out, seeds=given.seeds, metric="accuracy", dims=1)
        for row in result["rows"]:
            kept = {key: row[key] for key in KEPT}
            seeds = {"seeds": [run["accuracy"] for run in row["runs"]]}
            figures.record(given, f"{path.stem}/{row['model']}", kept | seeds | machine)
            print(path.stem, row["model"], kept, flush=True)


if __name__ == "__main__":
    main()
