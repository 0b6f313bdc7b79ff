import numpy as np
import pytest
from numpy.testing import assert_allclose

from torchcaps import TorchcapsError
from torchcaps.analysis import align, chance_ratios


def test_a_line_has_ratio_one_and_points_along_its_differences():
    random = np.random.default_rng(0)
    directions, steps = random.standard_normal((200, 8)), random.standard_normal((200, 5, 1))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    line = align(steps * directions[:, None])
    assert_allclose(line.ratios, 1)
    assert_allclose(line.vectors, directions * np.sign(steps.mean(axis=1)))
    assert set((line.unoriented * line.vectors).sum(axis=1).round()) == {-1, 1}


def test_the_ratio_is_a_mean_of_uncentred_cosines():
    found = align([[10, 0], [10, 0], [0, 1]])
    assert_allclose(found.vectors, [1, 0])
    assert found.ratios == pytest.approx(2 / 3)


def test_what_did_not_move_has_no_direction():
    found = align([[[0, 0], [0, 0]], [[0, 0], [0, -2]], [[np.nan, 0], [1, 0]]])
    assert_allclose(found.ratios, [np.nan, 1, np.nan])
    assert_allclose(found.vectors, [[np.nan] * 2, [0, -1], [np.nan] * 2])


def test_a_random_walk_scores_as_high_as_the_published_networks():
    assert chance_ratios(32) == pytest.approx({"independent": 0.46, "random_walk": 0.84}, abs=0.01)


def test_a_single_vector_is_not_a_stack():
    with pytest.raises(TorchcapsError, match=r"\[..., T, D\]"):
        align([1, 2, 3])
