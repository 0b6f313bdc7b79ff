"""The intervals of a comparison hold the true value 95 times in 100, in simulated studies."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import ndtr

from torchcaps.comparison.intervals import interval
from torchcaps.comparison.tables import cells
from torchcaps.inference.statistics import accuracy_interval, difference_interval

CASES, STUDIES, SKILLS = 240, 600, (0.8, 1.1)


def study(random, seeds, folds, group_size, luck):
    """Two rows' hits. A group's ease, a case's and a training's luck add up to a normal margin."""
    groups = np.arange(CASES) // group_size
    parts = [np.flatnonzero(groups % (folds or 1) == fold) for fold in range(folds or 1)]
    design = SimpleNamespace(
        cases=SimpleNamespace(groups=groups if group_size > 1 else None),
        folds=folds,
        trials=[SimpleNamespace(rows=rows) for rows in parts],
    )
    ease, hits = random.normal(0, 0.8, CASES)[groups], []
    for skill in SKILLS:
        own = random.normal(0, 0.4, CASES)[groups] + random.normal(0, 0.4, (seeds, CASES))
        trained = random.normal(0, luck, (seeds, len(parts)))[:, groups % len(parts)]
        hits.append((skill + ease + own + trained > 0).astype(float))
    return design, *hits


@pytest.mark.parametrize(
    ("seeds", "folds", "group_size", "luck"),
    [
        (1, None, 1, 0.0),
        (3, None, 1, 0.02),  # The seeds agree, and the cases alone leave doubt.
        (2, None, 1, 0.3),
        (5, None, 1, 0.3),
        (3, None, 8, 0.1),
        (1, 5, 1, 0.3),
        (1, 5, 8, 0.1),
        (3, 5, 8, 0.3),
    ],
)
def test_coverage(seeds, folds, group_size, luck):
    random = np.random.default_rng(0)
    first, second = ndtr(np.array(SKILLS) / np.sqrt(0.8**2 + 2 * 0.4**2 + luck**2))
    covered = []
    for _ in range(STUDIES):
        design, one, other = study(random, seeds, folds, group_size, luck)
        low, high = interval(one, design, accuracy_interval, 0)
        least, most = interval(other - one, design, difference_interval, -1)
        covered.append([low <= first <= high, least <= second - first <= most])
    # Chance moves a share of 95% by 0.9 points.
    assert all(0.925 <= share <= 0.995 for share in np.mean(covered, 0)), np.mean(covered, 0)


@pytest.mark.parametrize(
    ("ends", "verdict", "shown"),
    [
        ([-0.011, 0.071], "no clear difference", "+3 points (-2 to +8)"),
        ([0.0041, 0.0561], "better", "+3.0 points (+0.4 to +5.7)"),
    ],
)
def test_a_difference_is_rounded_outwards_but_never_onto_zero(ends, verdict, shown):
    row = {"model": "b", "error": None, "accuracy": 0.5, "accuracy_interval": [0.4, 0.6]}
    row |= {"parameters": 1, "seconds": 1, "difference": 0.03, "verdict": verdict}
    row["difference_interval"] = ends
    assert cells({"rows": [row], "count": 300})[1][-1] == f"{verdict}: {shown}"
