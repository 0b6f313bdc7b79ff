"""Whether an input is like those that a model learned from."""

import math

from torch import Tensor

from torchcaps.models import Output

PASSING_SHARE = 0.95


def familiarity(out: Output) -> Tensor:
    """[B], higher for inputs that are more like the training data.

    It is the model's own measure if it has one, and otherwise its highest score.
    """
    return (out.scores.amax(1) if out.familiarity is None else out.familiarity).float()


def familiarity_threshold(validation: Tensor) -> float:
    """The value that 95% of the validation images reach."""
    values = validation.sort(descending=True).values
    last = values[math.ceil(PASSING_SHARE * len(values) - 1e-9) - 1].item()
    # Another batch size rounds differently, which must not turn away the last image that passes.
    return last - 1e-5 * abs(last)
