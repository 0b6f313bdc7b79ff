"""Trains and tests the MNIST runs of docs/results.md.

    python experiments/mnist.py --data mnist [three-epochs/capsnet small ...]

The results go to experiments/results/mnist.json.
"""

import trials
from trials import Comparison

MODELS = {model: model for model in ("capsnet", "ar-capsnet", "cnn")}
COMPARISONS = {
    "three-epochs": Comparison(MODELS, epochs=3, memory=True),
    "small": Comparison({"{seed}": "ar-capsnet-small"}, recipe="digits", minutes=10, seeds=3),
    "efficient": Comparison(
        {"{seed}": "efficient-capsnet"},
        recipe="digits",
        minutes=35,
        seeds=3,
        settings={"validation": 0},
    ),
    "equal-time": Comparison(MODELS, recipe="digits", minutes=25),
    "unaugmented": Comparison({"ar-capsnet": ("ar-capsnet", {"augmentation.shift": 0})}, epochs=3),
    "ablation": Comparison(
        {
            f"{n}-{decoder}-{{seed}}".lower(): ("capsnet", {"iterations": n, "decoder": decoder})
            for n in (1, 3)
            for decoder in (False, True)
        },
        epochs=3,
        seeds=3,
    ),
}


def main() -> None:
    parser = trials.parser(__doc__.splitlines()[0], "mnist")
    parser.add_argument("--data", default="mnist", help="a copy of MNIST")
    arguments = parser.parse_args()
    trials.run(COMPARISONS, dict.fromkeys(COMPARISONS, arguments.data).get, arguments)


if __name__ == "__main__":
    main()
