"""Trains and tests the MNIST runs of docs/results.md.

    python experiments/mnist.py --data mnist [three-epochs/capsnet small ...]

Each result is added to experiments/results/mnist.json as it arrives. The same command goes on
after an interruption, and scores no run on the test split twice.
"""

import argparse
from pathlib import Path

import figures
import trials

from torchcaps.training import evaluate

MODELS = ("capsnet", "ar-capsnet", "cnn")
SEEDS = (0, 1, 2)
TRIALS = {
    **{f"three-epochs/{model}": f"--model {model} --epochs 3" for model in MODELS},
    **{
        f"small/{seed}": f"--model ar-capsnet-small --recipe digits --minutes 10 --seed {seed}"
        for seed in SEEDS
    },
    **{f"equal-time/{model}": f"--model {model} --recipe digits --minutes 25" for model in MODELS},
    "unaugmented/ar-capsnet": "--model ar-capsnet --epochs 3 --set augmentation.shift=0",
    **{
        f"ablation/{iterations}-{decoder}-{seed}": f"--model capsnet --epochs 3 --seed {seed} "
        f"--option iterations={iterations} --option decoder={decoder}"
        for seed in SEEDS
        for iterations in (1, 3)
        for decoder in ("false", "true")
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="the runs, or groups of them; all by default")
    parser.add_argument("--data", default="mnist", help="a copy of MNIST")
    parser.add_argument("--runs", type=Path, default=Path("runs/mnist"), help="for the run folders")
    parser.add_argument("--results", type=Path, default=figures.FOLDER / "mnist.json")
    parser.add_argument("--tune", action="store_true", help="leave the test split alone")
    arguments = parser.parse_args()
    known = {*TRIALS, *(name.split("/")[0] for name in TRIALS)}
    if unknown := set(arguments.names) - known:
        parser.error(f"unknown run {unknown.pop()!r}: expected some of {', '.join(sorted(known))}")

    for name, flags in TRIALS.items():
        if arguments.names and not {name, name.split("/")[0]} & set(arguments.names):
            continue
        folder, result = arguments.runs / name, figures.read(arguments.results).get(name, {})
        if "test" not in result:
            if not (result and folder.exists()):
                result = trials.train(flags.split(), arguments.data, folder)
            if not arguments.tune:
                result["test"] = evaluate(folder, arguments.data)["accuracy"]
            figures.add(arguments.results, name, result)
        print(name, result)


if __name__ == "__main__":
    main()
