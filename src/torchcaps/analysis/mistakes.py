"""Which classes are confused, and which images are mistaken with most confidence."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchcaps.analysis.inference import present_classes
from torchcaps.devices import host_by_default
from torchcaps.inference.scoring import score
from torchcaps.models import Classifier
from torchcaps.tasks import THRESHOLD, Task, task_of
from torchcaps.tasks.classification import MAX_MATRIX_CLASSES, confusions


@dataclass(frozen=True, kw_only=True, eq=False)
class Mistakes:
    """The answers to B images, K of which are wrong.

    Attributes:
        accuracy: The share of images whose answer is wholly right.
        scores: The class scores [B, J].
        confusion: Counts [J, J] by true class and predicted class. For multi-hot labels it is
            [J + 1, J + 1], and class J stands for nothing: each label that was found counts on
            the diagonal, and missed ones are paired with wrong ones, from the worst pair down.
            Empty above 1,000 classes.
        confusions: Each (true class, predicted class, count) off its diagonal, commonest first.
        indices: The mistaken images [K], by how far the wrong score exceeds the true one.
        predicted: The highest-scoring wrong class of each [K]; J if labels were only missed.
        true: The lowest-scoring missed class of each [K]; J if none was missed.
    """

    accuracy: float
    scores: np.ndarray
    confusion: np.ndarray
    confusions: Sequence[tuple[int, int, int]] = ()
    indices: np.ndarray
    predicted: np.ndarray
    true: np.ndarray


@host_by_default()
def find_mistakes(model: Classifier, images: Tensor, labels: Tensor) -> Mistakes:
    """Compares a model's answers with the labels.

    As in `evaluate`, the answer is the highest score or, for multi-hot labels, all above 0.5.

    Args:
        model: Any network of `create_model` or `load`.
        images: [B, C, H, W] in 0..1.
        labels: Class indices [B], or multi-hot [B, J].

    Examples:
        >>> from torchcaps import create_model
        >>> model = create_model("capsnet", stem_channels=8, channels=2)
        >>> found = find_mistakes(model, torch.rand(3, 1, 28, 28), torch.tensor([3, 7, 7]))
        >>> found.confusion.sum(axis=1).tolist()
        [0, 0, 0, 1, 0, 0, 0, 2, 0, 0]
    """
    present = present_classes(model, images, labels)
    return mistakes_in(score(model, images).numpy(), present, task_of(labels))


def answers(scores: np.ndarray, task: Task) -> np.ndarray:
    """The classes that scores [B, J] stand for, as bool [B, J]."""
    return task.present(task.answer(torch.from_numpy(scores)), scores.shape[1]).numpy()


def mistakes_in(scores: np.ndarray, present: np.ndarray, task: Task) -> Mistakes:
    """`find_mistakes` for scores [B, J] and labels as bool [B, J]."""
    given = answers(scores, task)
    lacking, surplus = present & ~given, given & ~present
    width = max(1, *(each.sum(axis=1).max(initial=0) for each in (lacking, surplus)))
    missed, extra = _ranked(lacking, scores, width), _ranked(surplus, -scores, width)
    nothing = scores.shape[1]
    paired = (missed != nothing) | (extra != nothing)
    confusion = np.zeros((0, 0), int)
    if nothing <= MAX_MATRIX_CLASSES:
        confusion = np.diag([*(present & given).sum(axis=0), 0])
        np.add.at(confusion, (missed[paired], extra[paired]), 1)
    wrong = np.flatnonzero(paired[:, 0])
    true, predicted = missed[wrong, 0], extra[wrong, 0]
    padded = np.pad(scores, ((0, 0), (0, 1)), constant_values=THRESHOLD)
    order = np.argsort(padded[wrong, true] - padded[wrong, predicted], kind="stable")
    return Mistakes(
        accuracy=(len(scores) - len(wrong)) / len(scores),
        scores=scores,
        confusion=confusion if task.multi_label else confusion[:-1, :-1],
        confusions=confusions(missed[paired].tolist(), extra[paired].tolist()),
        indices=wrong[order],
        predicted=predicted[order],
        true=true[order],
    )


def _ranked(chosen: np.ndarray, keys: np.ndarray, width: int) -> np.ndarray:
    """Each row's chosen classes, lowest key first, filled up with J."""
    rows, classes = chosen.nonzero()
    places = np.arange(len(rows)) - np.searchsorted(rows, rows)
    ranked = np.full((len(chosen), width), chosen.shape[1])
    ranked[rows, places] = classes[np.lexsort((keys[rows, classes], rows))]
    return ranked
