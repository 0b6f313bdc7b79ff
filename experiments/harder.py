"""Trains and tests the runs of docs/results.md on data that is harder than MNIST.

    python experiments/harder.py [fashion affnist/cnn ...]

The results go to experiments/results/harder.json.
"""

import trials

DEPTHS, SIZES = (0, 1, 2, 4), (16, 32)
TRIALS = {
    "fashion/capsnet": "--model capsnet --recipe long --minutes 15 --set centre=false",
    "fashion/ar-capsnet": "--model ar-capsnet --recipe long --minutes 15",
    "fashion/cnn": "--model cnn --recipe long --minutes 15",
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
    **{
        f"cifar/{name}": f"--model {model} --recipe photos --minutes 30"
        for name, model in {
            "capsnet": "capsnet --option leaky=true --option channels=64 --option crop=4",
            "ar-capsnet": "ar-capsnet --option depth=4",  # Each as its paper has it on CIFAR-10.
        }.items()
    },
    # AR CapsNet's epochs, because the recorded run is from a slower machine than the two above.
    "cifar/cnn": "--model cnn --recipe photos --epochs 11",
    **{
        f"grid/{depth}-{size}": "--model ar-capsnet --recipe photos --epochs 2 "
        f"--option depth={depth} --option capsule_size={size}"
        for depth in DEPTHS
        for size in SIZES
    },
}


def main() -> None:
    parser = trials.parser(__doc__.splitlines()[0], "harder")
    parser.add_argument("--mnist", default="mnist", help="a copy of MNIST")
    parser.add_argument("--fashion", default="fashion-mnist", help="a copy of Fashion-MNIST")
    parser.add_argument("--cifar", default="cifar10-jpeg", help="a copy of CIFAR-10")
    arguments = parser.parse_args()
    data = {
        "fashion": arguments.fashion,
        "affnist": f"generated-affnist:{arguments.mnist}",
        "multimnist": f"multimnist:{arguments.mnist}",
        "cifar": arguments.cifar,
        "grid": arguments.cifar,
    }
    trials.run(TRIALS, data.__getitem__, arguments)


if __name__ == "__main__":
    main()
