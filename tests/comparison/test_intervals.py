"""The intervals of a comparison hold the true value 95 times in 100, in simulated studies."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import ndtr
from support.studies import verdicts

from torchcaps.comparison.intervals import interval
from torchcaps.comparison.tables import cells
from torchcaps.inference.statistics import accuracy_interval, difference_interval

CASES, STUDIES, SKILLS = 240, 600, (0.8, 1.1)


def design_of(group_size, seeds, folds=None, trials=()):
    groups = np.arange(CASES) // group_size if group_size > 1 else None
    cases = SimpleNamespace(groups=groups)
    return SimpleNamespace(cases=cases, seeds=list(range(seeds)), folds=folds, trials=trials)


def one_split(random, seeds, group_size, luck):
    """Two rows' hits. A group's ease, a case's and a training's luck add up to a normal margin."""
    groups = np.arange(CASES) // group_size
    ease, hits = random.normal(0, 0.8, CASES)[groups], []
    for skill in SKILLS:
        own = random.normal(0, 0.4, CASES)[groups] + random.normal(0, 0.4, (seeds, CASES))
        hits.append((skill + ease + own + random.normal(0, luck, (seeds, 1)) > 0).astype(float))
    return design_of(group_size, seeds), *hits


def cross_validation(random, seeds, group_size, signals, features=50, folds=5):
    """The hits of rows that really learn, so that folds are alike through the cases they share.

    Each row sees features of its own, and takes their mean over its training cases as its weights.
    The features are multiplied by the case's label, -1 or 1, so a positive score is a hit.
    """
    groups = np.arange(CASES) // group_size
    trials = []
    for seed in range(seeds):
        fold_of = random.permutation(groups[-1] + 1)[groups] % folds
        trials += [SimpleNamespace(seed=seed, rows=fold_of == fold) for fold in range(folds)]
    hits = np.zeros((len(signals), seeds, CASES))
    for row, signal in zip(hits, signals, strict=True):
        shared, own = random.normal(0, 0.5**0.5, (2, CASES, features))
        x = signal / features**0.5 + shared[groups] + own
        for trial in trials:
            row[trial.seed, trial.rows] = x[trial.rows] @ x[~trial.rows].mean(0) > 0
    return design_of(group_size, seeds, folds, trials), *hits


@pytest.mark.parametrize(
    ("seeds", "group_size", "luck"),
    [
        (1, 1, 0.0),
        (3, 1, 0.02),  # The seeds agree, and the cases alone leave doubt.
        (2, 1, 0.3),
        (5, 1, 0.3),
        (3, 8, 0.1),
    ],
)
def test_coverage_on_one_split(seeds, group_size, luck):
    random = np.random.default_rng(0)
    first, second = ndtr(np.array(SKILLS) / np.sqrt(0.8**2 + 2 * 0.4**2 + luck**2))
    covered = []
    for _ in range(STUDIES):
        design, one, other = one_split(random, seeds, group_size, luck)
        low, high = interval(one, design, accuracy_interval, 0)
        least, most = interval(other - one, design, difference_interval, -1)
        covered.append([low <= first <= high, least <= second - first <= most])
    # Chance moves a share of 95% by 0.9 points.
    assert all(0.925 <= share <= 0.995 for share in np.mean(covered, 0)), np.mean(covered, 0)


@pytest.mark.parametrize("signal", [0.5, 1.0])
@pytest.mark.parametrize("group_size", [1, 8])
@pytest.mark.parametrize("seeds", [1, 3])
def test_coverage_on_folds_whose_training_sets_overlap(seeds, group_size, signal):
    random, accuracies, intervals = np.random.default_rng(0), [], []
    for _ in range(STUDIES):
        design, one, other = cross_validation(random, seeds, group_size, [signal, signal])
        accuracies += [one.mean(), other.mean()]
        difference = interval(other - one, design, difference_interval, -1)
        intervals.append([interval(one, design, accuracy_interval, 0), difference])
    truth, (low, high) = [np.mean(accuracies), 0], np.moveaxis(intervals, 2, 0)
    covered = ((low <= truth) & (truth <= high)).mean(0)
    assert all(0.925 <= share <= 0.995 for share in covered), covered


@pytest.mark.parametrize("seeds", [1, 3])
def test_folds_still_find_a_true_difference(seeds):
    random, found = np.random.default_rng(0), []
    for _ in range(200):
        design, one, other = cross_validation(random, seeds, 1, [0.6, 1.2])  # 67% against 86%.
        found.append(interval(other - one, design, difference_interval, -1)[0] > 0)
    assert np.mean(found) >= 0.7


@pytest.mark.parametrize(
    ("signal", "setting"),
    [
        (0.8, {"units": 20}),
        (0.8, {"units": 12, "size": 8}),
        (0.8, {"units": 200, "rare": 0.025}),
        (0.8, {"units": 40, "size": 8, "rare": 0.125}),
        (0.0, {"units": 30, "size": 8, "folds": 5, "seeds": 3}),
    ],
)
def test_no_metric_calls_more_than_one_in_twenty_equal_models_different(signal, setting):
    assert verdicts(400, [signal, signal], **setting).sum(0).max() <= 0.05


def test_rows_that_favour_opposite_classes_differ_in_accuracy_alone():
    accuracy, *others = verdicts(300, [0.8, 0.8], units=200, rare=0.025, leaning=0.5).sum(0)
    assert accuracy > 0.9 and max(others) <= 0.05


@pytest.mark.parametrize(
    "setting", [{"units": 100}, {"units": 300, "rare": 0.1}, {"units": 240, "folds": 5, "seeds": 3}]
)
def test_every_metric_finds_a_true_difference(setting):
    assert verdicts(60, [0.6, 1.3], **setting)[1].min() >= 0.7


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
