"""Trains and tests the runs of docs/results.md on data that is harder than MNIST.

    python experiments/harder.py [fashion affnist/cnn ...]

The results go to experiments/results/harder.json.
"""

import trials

MODELS = ("capsnet", "ar-capsnet", "cnn")
TRIALS = {
    **{f"fashion/{model}": f"--model {model} --recipe long --minutes 15" for model in MODELS},
    **{
        f"affnist/{name}": f"--model {model} --recipe long --minutes 15"
        for name, model in {
            "capsnet": "capsnet",
            "capsnet-shared": "capsnet --option shared=true",
            "ar-capsnet": "ar-capsnet --option capsule_size=16",  # Its paper's size on affNIST.
            "cnn": "cnn",
        }.items()
    },
    **{
        f"multimnist/{model}": f"--model {model} --recipe long --minutes 25"
        for model in ("capsnet", "cnn")
    },
}


def main() -> None:
    parser = trials.parser(__doc__.splitlines()[0], "harder")
    parser.add_argument("--mnist", default="mnist", help="a copy of MNIST")
    parser.add_argument("--fashion", default="fashion-mnist", help="a copy of Fashion-MNIST")
    arguments = parser.parse_args()
    data = {
        "fashion": arguments.fashion,
        "affnist": f"generated-affnist:{arguments.mnist}",
        "multimnist": f"multimnist:{arguments.mnist}",
    }
    trials.run(TRIALS, data.__getitem__, arguments)


if __name__ == "__main__":
    main()
