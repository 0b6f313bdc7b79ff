"""Trains and tests the runs of docs/results.md on data that is harder than MNIST.

    python experiments/harder.py [fashion affnist/cnn ...]

The results go to experiments/results/harder.json.
"""

import trials
from trials import Comparison

DEPTHS, SIZES = (0, 1, 2, 4), (16, 32)
COMPARISONS = {
    "fashion": Comparison(
        {"capsnet": ("capsnet", {"centre": False}), "ar-capsnet": "ar-capsnet", "cnn": "cnn"},
        recipe="long",
        minutes=15,
    ),
    "affnist": Comparison(
        {
            "capsnet": "capsnet",
            "capsnet-shared": ("capsnet", {"shared": True}),
            "ar-capsnet": ("ar-capsnet", {"capsule_size": 16}),  # Its paper's size on affNIST.
            "cnn": "cnn",
        },
        recipe="long",
        minutes=15,
    ),
    "multimnist": Comparison({"capsnet": "capsnet", "cnn": "cnn"}, recipe="long", minutes=25),
    "overlapping": Comparison(
        {
            "capsnet-small": "capsnet-small",
            "capsnet-small-digits": ("capsnet-small", {"recipe": "digits"}),
        },
        recipe="long",
        minutes=25,
    ),
    "controls": Comparison(
        {
            "cnn-small": "cnn-small",
            "capsnet-small-1": ("capsnet-small", {"iterations": 1}),
            "capsnet-small": "capsnet-small",
        },
        recipe="long",
        minutes=15,
    ),
    "cifar": Comparison(
        {
            # Each as its paper has it on CIFAR-10.
            "capsnet": ("capsnet", {"leaky": True, "channels": 64, "crop": 4}),
            "ar-capsnet": ("ar-capsnet", {"depth": 4}),
            # AR CapsNet's epochs, because the recorded run is from a slower machine than those two.
            "cnn": ("cnn", {"epochs": 11}),
        },
        recipe="photos",
        minutes=30,
    ),
    "grid": Comparison(
        {
            f"{depth}-{size}": ("ar-capsnet", {"depth": depth, "capsule_size": size})
            for depth in DEPTHS
            for size in SIZES
        },
        recipe="photos",
        epochs=2,
    ),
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
        **dict.fromkeys(("multimnist", "overlapping", "controls"), f"multimnist:{arguments.mnist}"),
        "cifar": arguments.cifar,
        "grid": arguments.cifar,
    }
    trials.run(COMPARISONS, data.__getitem__, arguments)


if __name__ == "__main__":
    main()
