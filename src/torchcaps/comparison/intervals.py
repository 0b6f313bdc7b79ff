"""Intervals that cover both the sampling of the cases and the chance in training."""

import math
from collections.abc import Callable

import numpy as np

from torchcaps.comparison.design import Design
from torchcaps.inference.statistics import Interval


def interval(
    values: np.ndarray, design: Design, over_cases: Callable[..., Interval], least: float
) -> list[float]:
    """The 95% interval, within `least`..1, for the mean of values [seeds, cases].

    The interval `over_cases` is widened by what the seeds' means, or else the folds', vary beyond
    that, at Student's quantile. Squares add, as in Banerjee's method: Welch's covers too seldom
    with so few trainings. It is never narrower than Student's interval over those means alone.
    """
    from scipy.special import ndtri, stdtrit

    mean = values.mean()
    low, high = over_cases(values.mean(0), design.cases.groups)
    # The part of the means' variance that comes from the cases is already counted.
    if len(values) > 1:
        means, counted = values.mean(1), values.var(0, ddof=1).mean() / values.size
    else:
        means = np.array([values[0, trial.rows].mean() for trial in design.trials])
        counted = ((high - low) / (2 * ndtri(0.975))) ** 2
    if len(means) > 1:
        variance, t = means.var(ddof=1) / len(means), stdtrit(len(means) - 1, 0.975)
        added, alone = t * math.sqrt(max(variance - counted, 0)), t * math.sqrt(variance)
        low = mean - max(math.hypot(mean - low, added), alone)
        high = mean + max(math.hypot(high - mean, added), alone)
    return [max(float(low), least), min(float(high), 1.0)]
