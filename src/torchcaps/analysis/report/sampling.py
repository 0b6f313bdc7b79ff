"""Which images each part of the report looks at."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from torchcaps.analysis.report.budget import Budget
from torchcaps.tasks import Task

_MAX_SCORED = 10_000
_EXAMPLES = 10
_MAX_ROUTED = 32
_MAX_DECODED = 300


@dataclass(frozen=True, kw_only=True, eq=False)
class Sample:
    """Rows of the split, for each analysis."""

    scored: np.ndarray
    examples: np.ndarray
    example_classes: np.ndarray  # The true class that each example stands for; −1 if it has none.
    decoded: np.ndarray  # Some of `scored`.
    routed: np.ndarray
    moved: np.ndarray
    moved_classes: np.ndarray
    distorted: np.ndarray


def choose(labels: Tensor, task: Task, budget: Budget, *, image: int | None, seed: int) -> Sample:
    """Draws at random where an accuracy is estimated, and evenly over the classes elsewhere."""
    order = np.random.default_rng(seed).permutation(len(labels))
    places, named = (each.numpy() for each in task.pairs(labels[order]))
    rows, classes = _each_class_in_turn(order[places], named, max(_EXAMPLES, budget.moved))
    by_class = np.argsort(classes[:_EXAMPLES], kind="stable")
    examples = dict(zip(rows[by_class].tolist(), classes[by_class].tolist(), strict=True))
    if image is not None or not examples:
        first = int(order[0]) if image is None else image
        label = next(iter(named[order[places] == first]), -1)
        examples = {first: int(label)} | examples
    return Sample(
        scored=np.sort(order[: max(_MAX_SCORED, budget.distorted)]),
        examples=np.array(list(examples)),
        example_classes=np.array(list(examples.values())),
        decoded=order[:_MAX_DECODED],
        routed=order[: min(_MAX_ROUTED, budget.distorted)],
        moved=rows[: budget.moved],
        moved_classes=classes[: budget.moved],
        distorted=order[: budget.distorted],
    )


def _each_class_in_turn(
    cases: np.ndarray, classes: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Up to `count` different rows of these pairs, and the class that each was taken for."""
    waiting = {int(j): iter(cases[classes == j]) for j in np.unique(classes)}
    taken: dict[int, int] = {}
    while waiting and len(taken) < count:
        for label, rows in list(waiting.items()):
            row = next((int(row) for row in rows if row not in taken), None)
            if row is None:
                del waiting[label]
            else:
                taken[row] = label
    return np.array(list(taken), int)[:count], np.array(list(taken.values()), int)[:count]
