"""What a target is, how scores become answers, and how good those are."""

from torch import Tensor

from torchcaps.tasks.base import Task
from torchcaps.tasks.classification import Classification
from torchcaps.tasks.multi_label import THRESHOLD, MultiLabel

__all__ = ["THRESHOLD", "Classification", "MultiLabel", "Task", "task_for", "task_of"]


def task_for(multi_label: bool) -> Task:
    """The task of data, a run or a model."""
    return MultiLabel() if multi_label else Classification()


def task_of(labels: Tensor) -> Task:
    """The task of bare labels, which only the functions that users call are given."""
    return task_for(labels.dim() == 2)
