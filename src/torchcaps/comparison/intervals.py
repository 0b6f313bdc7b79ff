"""Intervals that cover both the sampling of the cases and the chance in training."""

import math
from collections.abc import Callable

import numpy as np

from torchcaps.comparison.design import Design
from torchcaps.inference.statistics import Interval, student

_MOST_GROUPED_MEANS = 8  # Counting all 15 of 5 folds × 3 seeds calls 6% of equal models different.


def interval(
    values: np.ndarray,
    design: Design,
    over_cases: Callable[..., Interval],
    least: float,
    weights: np.ndarray | None = None,
    overlap: float = 1.0,
) -> list[float]:
    """The 95% interval, within `least`..1, for the mean of values [seeds, cases].

    The interval `over_cases` is widened by what the seeds' means vary beyond that, at Student's
    quantile. Squares add, as in Banerjee's method: Welch's covers too seldom with so few trainings.
    It is never narrower than Student's interval over the seeds alone, or over the folds.
    """
    weights = np.ones(values.shape[1]) if weights is None else weights
    means = np.average(values, 1, weights)
    mean, (low, high) = means.mean(), over_cases(values.mean(0), design.cases.groups, weights)
    reaches = np.abs(np.array([low, high]) - mean)
    if len(values) > 1:
        variance, t = means.var(ddof=1) / len(values), student(len(values))
        counted = (values * weights).var(0, ddof=1).mean() / values.size  # What the cases explain.
        added = t * math.sqrt(max(variance - counted, 0))
        reaches = np.maximum(np.hypot(reaches, added), t * math.sqrt(variance))
    if design.folds:
        reaches = np.maximum(reaches, _over_folds(values, weights, design, overlap))
    low, high = min(low, mean - reaches[0]), max(high, mean + reaches[1])
    return [max(float(low), least), min(float(high), 1.0)]


def _over_folds(values: np.ndarray, weights: np.ndarray, design: Design, overlap: float) -> float:
    """Half of Nadeau and Bengio's interval, whose term 1 / (folds - 1) is test over training cases.

    Folds share most of their training cases, so they agree more than new studies would. More seeds
    divide the same cases again, so they do not lower the term 1 / folds.
    """
    folds = len(design.trials) // len(design.seeds)
    means = [
        np.average(values[design.seeds.index(trial.seed), trial.rows], weights=weights[trial.rows])
        for trial in design.trials
        if weights[trial.rows].any()
    ]
    count = len(means)
    if design.cases.groups is not None:  # A group's mean hardly changes with the seed.
        count = min(count, max(folds, _MOST_GROUPED_MEANS))
    return student(count) * math.sqrt(np.var(means, ddof=1) * (1 / folds + overlap / (folds - 1)))
