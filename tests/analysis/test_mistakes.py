import pytest
import torch
from support.analysis import Known

from torchcaps import TorchcapsError
from torchcaps.analysis import find_mistakes


def judged(scores, labels):
    images = torch.tensor(scores)[:, None, None]
    model = Known(lambda images: images.flatten(1), images.shape[1:], len(scores[0]))
    return find_mistakes(model, images, torch.tensor(labels))


def test_mistakes_are_counted_by_true_class_and_ordered_by_margin():
    scores = [[0.9, 0.1, 0.0], [0.9, 0.8, 0.0], [0.1, 0.0, 0.7], [0.0, 0.1, 0.8]]
    found = judged(scores, [0, 1, 1, 2])
    assert found.accuracy == 0.5
    assert found.confusion.tolist() == [[1, 0, 0], [1, 0, 1], [0, 0, 1]]
    assert found.indices.tolist() == [2, 1]
    assert (found.predicted.tolist(), found.true.tolist()) == ([2, 0], [1, 1])


def test_a_missed_label_is_paired_with_a_wrong_one_or_with_nothing():
    scores = [[0.9, 0.6, 0.2], [0.9, 0.4, 0.2], [0.2, 0.1, 0.9], [0.9, 0.9, 0.8]]
    found = judged(scores, [[1, 1, 0]] * 4)
    assert found.accuracy == 0.25
    assert found.confusion.tolist() == [[3, 0, 0, 1], [0, 2, 1, 1], [0, 0, 0, 0], [0, 0, 1, 0]]
    assert found.indices.tolist() == [2, 3, 1]
    assert (found.predicted.tolist(), found.true.tolist()) == ([2, 2, 3], [1, 3, 1])


def test_every_image_counts_once_across_batches():
    found = judged([[1.0, 0.0]] * 256 + [[0.0, 1.0]], [0] * 257)
    assert found.confusion.tolist() == [[256, 1], [0, 0]]
    assert found.indices.tolist() == [256]


def test_scores_that_are_not_numbers_are_no_answer():
    with pytest.raises(TorchcapsError, match="scores are NaN"):
        judged([[float("nan"), 0.0]], [0])
