"""How far a figure can be trusted: 95% intervals, ROC curves, and the digits worth printing.

SciPy and scikit-learn take a second to import, so each function imports what it needs.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

Interval = tuple[float, float]

_QUANTILE = 0.975
_Z = 1.959963984540054  # The normal distribution's.
_FEW_DISAGREEMENTS = 200  # With more, Student's test is as good as the exact one.
_FLIPS = 2**13


def accuracy_interval(
    correct: ArrayLike, groups: ArrayLike | None = None, weights: np.ndarray | None = None
) -> Interval:
    """Wilson's interval for the share of cases that are right.

    With groups or weights, it is taken at Korn and Graubard's effective count: that of independent
    cases whose accuracy would vary as much as it does over these.

    Args:
        correct: [N], true or false; or each case's share of right answers, as over seeds.
        groups: [N], the name of each case's group.
        weights: [N], each case's say in the share. Their mean is 1.
    """
    values = np.asarray(correct, np.float64)
    weights = np.ones(len(values)) if weights is None else weights
    sums, sizes = _by_group(values * weights, groups), _by_group(weights, groups)
    share, count = sums.sum() / sizes.sum(), _effective_groups(weights)
    if len(sizes) > 1 and (sizes != 1).any():
        widening = student(_effective_groups(sizes)) / _Z
        variance = _jackknife_variance(sums, sizes) * widening**2
        if variance > 0 and 0 < share < 1:
            count = min(count, share * (1 - share) / variance)
    return _guarded(_wilson(share, count if len(sizes) > 1 else 1), sizes, 0)


def difference_interval(
    differences: ArrayLike, groups: ArrayLike | None = None, weights: np.ndarray | None = None
) -> Interval:
    """The interval for the mean of paired differences, each from -1 to 1.

    It is Student's, over cases or groups, with Agresti and Min's half a win and half a loss for
    each case of one more group, so that models that never disagree still get a width. It excludes
    zero only if the exact test agrees.
    """
    values = np.asarray(differences, np.float64)
    weights = np.ones(len(values)) if weights is None else weights
    sums, sizes = _by_group(values * weights, groups), _by_group(weights, groups)
    if len(sizes) < 2:
        return -1.0, 1.0
    mean = sums.sum() / sizes.sum()
    # A rare class's few groups may all agree by chance, so one more of them is in doubt too.
    heaviest = _by_group(weights - 1, groups).max()
    added = (sizes.mean() * (1 + mean**2) + heaviest**2 / 2) / len(values) ** 2
    reach = student(_effective_groups(sizes)) * math.sqrt(_jackknife_variance(sums, sizes) + added)
    low, high = _guarded((mean - reach, mean + reach), sizes, -1)
    if low * high > 0 and _could_be_chance(sums[sums != 0]):
        return min(low, 0.0), max(high, 0.0)
    return low, high


def _could_be_chance(gains: np.ndarray) -> bool:
    """Fisher's test, in which each gain might as well have been a loss. For hits, McNemar's."""
    count = len(gains)
    if count > _FEW_DISAGREEMENTS:
        return False
    if 2**count <= _FLIPS:
        flips = (np.arange(2**count)[:, None] >> np.arange(count) & 1).astype(bool)
    else:
        flips = np.random.default_rng(0).integers(2, size=(_FLIPS, count), dtype=bool)
    as_far = np.abs(gains.sum() - 2 * (flips @ gains)) >= abs(gains.sum()) - 1e-9
    return bool(as_far.mean() > 2 * (1 - _QUANTILE))


def _by_group(values: np.ndarray, groups: ArrayLike | None) -> np.ndarray:
    """Each group's sum. Without groups, each case is one."""
    if groups is None:
        return values
    return np.bincount(np.unique(np.asarray(groups), return_inverse=True)[1], values)


def _jackknife_variance(sums: np.ndarray, sizes: np.ndarray) -> float:
    """Of the mean, from how far it moves when each group is left out."""
    moves = (sums - sums.sum() / sizes.sum() * sizes) / (sizes.sum() - sizes)
    return float(np.square(moves).sum() * (len(sizes) - 1) / len(sizes))


def _effective_groups(sizes: np.ndarray) -> float:
    """Kish's count: fewer than there are, if their sizes differ."""
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


def student(count: float) -> float:
    """Student's quantile for the mean of so many values."""
    from scipy.special import stdtrit

    return float(stdtrit(max(1, count - 1), _QUANTILE))


def _wilson(share: float, count: float) -> Interval:
    added = _Z**2 / count
    reach = math.sqrt(added * share * (1 - share) + added**2 / 4)
    low, high = ((share + added / 2 + side * reach) / (1 + added) for side in (-1, 1))
    return (0.0 if share == 0 else low), (1.0 if share == 1 else high)


def _guarded(interval: Interval, sizes: np.ndarray, least: float) -> Interval:
    """Within `least`..1, and no nearer to either end than as many unanimous cases as groups allow.

    With 20 groups, the lower bound cannot exceed 84%.
    """
    doubt = (1 - least) * _wilson(0, _effective_groups(sizes))[1]
    low, high = np.clip(interval, (least, least + doubt), (1 - doubt, 1))
    return float(low), float(high)


def roc_auc(scores: ArrayLike, present: ArrayLike) -> float | None:
    """The chance that a case of a class outscores one that is not; None without both kinds."""
    from sklearn.metrics import roc_auc_score

    present = np.asarray(present, bool)
    return float(roc_auc_score(present, np.asarray(scores))) if _has_both(present) else None


def roc_curve(scores: ArrayLike, present: ArrayLike) -> tuple[np.ndarray, np.ndarray] | None:
    """A class's rates of false and of true positives, from (0, 0) to (1, 1)."""
    from sklearn import metrics

    present = np.asarray(present, bool)
    return metrics.roc_curve(present, np.asarray(scores))[:2] if _has_both(present) else None


def _has_both(present: np.ndarray) -> Any:
    return present.any() and not present.all()


def decimals(count: int) -> int:
    """The decimals of a percentage whose last digit is no finer than one of `count` cases."""
    return min(2, max(0, len(str(count)) - 3))


def format_percent(share: float | None, count: int) -> str:
    """58% of 300, 58.3% of 1,000, 58.33% of 10,000. Only all is 100%, and only none is 0%."""
    if share is None:
        return "-"
    places = decimals(count)
    step, rounded = 10.0**-places, round(100 * share, places)
    if rounded == 100 and share < 1:
        return f">{100 - step:.{places}f}%"
    if rounded == 0 and share > 0:
        return f"<{step:.{places}f}%"
    return f"{rounded + 0.0:.{places}f}%"


def format_interval(interval: ArrayLike, count: int) -> str:
    """`52% to 64%`, rounded outwards."""
    places = decimals(count)
    low, high = np.round(np.asarray(interval) * 100 * 10**places, 6)
    ends = (math.floor(low), math.ceil(high))
    return " to ".join(f"{end / 10**places:.{places}f}%" for end in ends)
