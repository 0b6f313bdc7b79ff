"""Trains and tests the MNIST runs of docs/results.md.

    python experiments/mnist.py --data mnist [three-epochs/capsnet small ...]

The results go to experiments/results/mnist.json.
"""

import trials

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
    parser = trials.parser(__doc__.splitlines()[0], "mnist")
    parser.add_argument("--data", default="mnist", help="a copy of MNIST")
    arguments = parser.parse_args()
    trials.run(TRIALS, lambda _: arguments.data, arguments)


if __name__ == "__main__":
    main()
