import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support.analysis import noise, tiny

from torchcaps import TorchcapsError
from torchcaps.analysis import perturb


@pytest.mark.parametrize(
    ("name", "unit"), [("capsnet", 1), ("ar-capsnet", 6**0.5), ("ar-capsnet-small", 6**0.5)]
)
@torch.no_grad()
def test_one_element_moves_by_the_papers_offsets(name, unit):
    model, images = tiny(name), noise(1)
    grid = perturb(model, images[0], 2)
    assert_allclose(grid.offsets, np.linspace(-0.25, 0.25, 11) * unit, atol=1e-12)
    capsules = model(images).capsules.clone()
    capsules[0, 2, 4] += 0.15 * unit
    assert_allclose(grid.pictures[4, 8], model.decode(capsules, torch.tensor([2]))[0], atol=1e-6)
    assert grid.changes[:, 5].max() < 1e-6 < 1e-4 < grid.changes[:, 0].min()


def test_the_longest_capsule_is_the_default():
    model, images = tiny("capsnet"), noise(1)
    assert perturb(model, images[0], offsets=[1]).label == model(images).scores.argmax()


def test_bad_requests_name_their_cause():
    with pytest.raises(TorchcapsError, match="no decoder"):
        perturb(tiny("capsnet", decoder=False), noise(1)[0])
    with pytest.raises(TorchcapsError, match="below 3, received -1"):
        perturb(tiny("capsnet"), noise(1)[0], -1)
