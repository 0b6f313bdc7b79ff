"""Trains with nothing but the defaults on data of awkward sizes, all made from MNIST.

    python experiments/defaults.py --data mnist [two-digit few/capsnet ...]

The results go to experiments/results/defaults.json.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
import trials
from torch import Tensor
from trials import Comparison

from torchcaps.data import Split, load_data

Pair = tuple[Tensor, Tensor]


def digits(split: Split, labels: Tensor) -> Tensor:
    """A random image of each label, with no image drawn twice while others remain."""
    rows = torch.empty_like(labels)
    for digit in labels.unique():
        pool, places = (split.labels == digit).nonzero()[:, 0], (labels == digit).nonzero()[:, 0]
        rows[places] = pool[torch.randperm(len(pool))[torch.arange(len(places)) % len(pool)]]
    return split.images(rows)


def plain(split: Split, count: int, _: bool) -> Pair:
    labels = torch.arange(count) % 10
    return digits(split, labels), labels


def two_classes(split: Split, count: int, _: bool) -> Pair:
    labels = 4 + 5 * (torch.arange(count) % 2)
    return digits(split, labels), labels


def numbers(classes: int) -> Callable[[Split, int, bool], Pair]:
    def make(split: Split, count: int, _: bool) -> Pair:
        labels = torch.arange(count) % classes
        return torch.cat([digits(split, labels // 10), digits(split, labels % 10)], 3), labels

    return make


def unbalanced(split: Split, count: int, training: bool) -> Pair:
    shares = torch.logspace(0, -2, 10) if training else torch.ones(10)
    labels = torch.arange(10).repeat_interleave((shares / shares.sum() * count).round().long())
    return digits(split, labels), labels


def small(split: Split, count: int, training: bool) -> Pair:
    images, labels = plain(split, count, training)
    return F.adaptive_avg_pool2d(images, 16), labels


def large_colour(split: Split, count: int, training: bool) -> Pair:
    images, labels = plain(split, count, training)
    ink, paper = torch.rand(2, count, 3, 1, 1) / 2 + torch.tensor([0.5, 0]).view(2, 1, 1, 1, 1)
    coloured = (torch.lerp(paper, ink, images) * 255).byte()
    return F.interpolate(coloured, 224, mode="bilinear"), labels


class Case(NamedTuple):
    description: str
    make: Callable[[Split, int, bool], Pair]
    images: int
    epochs: int


CASES = {
    "two-digit": Case("two-digit numbers, 100 classes, 28×56", numbers(100), 8000, 4),
    "26-classes": Case("the numbers 00 to 25, 28×56", numbers(26), 1300, 3),
    "2-classes": Case("4 against 9", two_classes, 1000, 3),
    "unbalanced": Case("class sizes from 100 to 1", unbalanced, 2000, 3),
    "few": Case("a few hundred images", plain, 300, 10),
    "small": Case("16×16", small, 2000, 3),
    "large": Case("224×224 in colour", large_colour, 1000, 3),
}
MODELS = {model: model for model in ("capsnet", "ar-capsnet")}
TEST_IMAGES = 2000
COMPARISONS = {
    name: Comparison(MODELS, epochs=case.epochs, memory=True) for name, case in CASES.items()
}


def make_data(source: str, name: str) -> dict[str, Pair]:
    case, mnist = CASES[name], load_data(source)
    assert mnist.train is not None and mnist.test is not None
    torch.manual_seed(0)
    return {
        "train": case.make(mnist.train, case.images, True),
        "test": case.make(mnist.test, TEST_IMAGES, False),
    }


def main() -> None:
    parser = trials.parser(__doc__.splitlines()[0], "defaults")
    parser.add_argument("--data", default="mnist", help="a copy of MNIST")
    arguments = parser.parse_args()
    trials.run(COMPARISONS, partial(make_data, arguments.data), arguments)


if __name__ == "__main__":
    main()
