"""Simulated comparisons of two rows, which go through `compare`'s own arithmetic."""

from types import SimpleNamespace

import numpy as np

from torchcaps.comparison.metrics import Terms, areas, balanced, by_seed, placements

FEATURES = 50


class _Cases(SimpleNamespace):
    def __len__(self):
        return self.count


def study(random, signals, *, units, size=1, rare=0.5, seeds=1, folds=None, leaning=0.0):
    """Each metric's interval for the second row's gain, on `units` groups of `size` cases.

    The rows really learn, so that folds are alike through the cases that they share: each sees
    features of its own, and takes the difference of its training classes' means as its weights.
    With `leaning`, the rows favour opposite classes, which leaves their balanced accuracies equal.
    """
    groups = np.arange(units).repeat(size)
    labels = (groups < round(rare * units)).astype(int)
    sides, trials = 2 * labels - 1, []
    for seed in range(seeds):
        stratified = np.argsort(np.argsort(labels[::size] + random.random(units)))[groups]
        parts = [stratified % (folds or 1) == fold for fold in range(folds or 1)]
        trials += [SimpleNamespace(seed=seed, rows=rows) for rows in parts]
    design = SimpleNamespace(
        cases=_Cases(groups=groups if size > 1 else None, count=len(groups)),
        seeds=list(range(seeds)),
        folds=folds,
        trials=trials,
    )
    rows = []
    for signal, bias in zip(signals, (leaning, -leaning), strict=True):
        shared, own = random.normal(0, 0.5**0.5, (2, len(groups), FEATURES))
        x = sides[:, None] * signal / FEATURES**0.5 + shared[groups] + own
        hits, placed = [], []
        for trial in trials:
            if folds:
                one, other = (x[~trial.rows & (labels == label)].mean(0) for label in (1, 0))
                direction = one - other
            else:
                direction = 1 + random.normal(0, 0.3, FEATURES)
            scores = x[trial.rows] @ direction / np.linalg.norm(direction) + bias
            hits.append((scores > 0) == labels[trial.rows])
            placed.append(placements(scores[:, None], labels[trial.rows, None] == 1))
        right = by_seed(design, hits)
        rows.append(
            [Terms(right, np.ones(len(groups))), balanced(right, labels), areas(design, placed)]
        )
    return [second.gain(first, design)[1] for first, second in zip(*rows, strict=True)]


def verdicts(count, signals, **setting):
    """The shares of `count` studies that say "worse" and "better", [2, metrics]."""
    random = np.random.default_rng(0)
    low, high = np.transpose([study(random, signals, **setting) for _ in range(count)], (2, 0, 1))
    return np.array([(high < 0).mean(0), (low > 0).mean(0)])
