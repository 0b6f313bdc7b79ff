import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support.analysis import Known, blob, centre, noise, tiny

from torchcaps import TorchcapsError
from torchcaps.analysis import align, measure_equivariance, untrained

DOTS = blob().expand(8, 1, 41, 41)
FIRST = torch.zeros(8, dtype=torch.long)


def of_position(function, shape=(1, 41, 41)):
    return Known(lambda images: torch.stack(function(*centre(images)), dim=1), shape)


def test_a_position_code_is_perfectly_equivariant_and_tells_left_from_right():
    moved = measure_equivariance(of_position(lambda x, y: [x, y, 1 + 0 * x]), DOTS, FIRST)
    assert moved.families[2:] == ("right", "left", "down", "up")
    expected = [[1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0]]
    assert_allclose(moved.vectors[0, 2:], expected, atol=1e-5)
    assert_allclose(moved.ratios[:, 2:], 1, atol=1e-5)
    assert_allclose(moved.cosines[:, 1:], -1, atol=1e-5)
    assert_allclose(moved.step_cosines[:, 1:], -1, atol=1e-5)
    assert moved.unrelated_ratios.mean() < 0.85


def test_a_distance_code_scores_as_high_but_cannot_tell_left_from_right():
    moved = measure_equivariance(of_position(lambda x, y: [x**2, y**2]), DOTS, FIRST)
    assert_allclose(moved.ratios[:, 2:], 1, atol=1e-5)
    assert_allclose(moved.cosines[:, 1:], 1, atol=1e-5)


def test_rotation_goes_in_five_steps_of_five_degrees():
    far = blob(50, size=(81, 121))  # Its arc is long beside interpolation's error.
    moved = measure_equivariance(of_position(lambda x, y: [x, y], far.shape), far[None], FIRST[:1])
    angles = np.radians([5, 10, 15, 20, 25])
    arc = align(np.stack([np.cos(angles) - 1, -np.sin(angles)], axis=1))
    assert_allclose(moved.vectors[0, :2], [arc.vectors, arc.vectors * [1, -1]], atol=2e-3)
    assert_allclose(moved.step_cosines[0, 0], -np.cos(angles), atol=2e-3)


def test_the_true_class_is_followed_and_an_invariant_one_has_no_ratio():
    def capsules(images):
        position = torch.stack(centre(images), dim=1)
        return torch.stack([position, 1 + 1e-7 * position], dim=1)

    moved = measure_equivariance(Known(capsules), DOTS[:5], torch.tensor([0, 1, 1, 0, 0]))
    assert_allclose(moved.ratios[:, 2], [1, np.nan, np.nan, 1, 1])
    assert moved.by_class(moved.ratios[:, 2]) == pytest.approx({0: 1, 1: np.nan}, nan_ok=True)


def test_ar_capsnet_is_read_before_its_tanh():
    model, image = tiny("ar-capsnet"), torch.zeros(1, 1, 16, 16)
    image[..., 4:12, 3:8] = 30  # Bright enough for the tanh to bend.
    with torch.no_grad():
        trace = model.trace(torch.cat([image.roll(step, -1) for step in range(6)]))
    before, after = (align((v[1:] - v[0])[:, 2]) for v in (trace.features, trace.output.capsules))
    moved = measure_equivariance(model, image, torch.tensor([2]))
    assert_allclose(moved.vectors[0, 2], before.vectors, atol=1e-4)
    assert np.abs(before.vectors - after.vectors).max() > 1e-2


@pytest.mark.parametrize(("size", "expected"), [(None, 16), (6, 6), (100, 24)])
def test_a_cnn_is_projected_down(size, expected):
    moved = measure_equivariance(tiny("cnn"), noise(1), FIRST[:1], size=size)
    assert moved.vectors.shape == (1, 6, expected)


def test_the_untrained_twin_is_seeded_and_leaves_the_random_state_alone():
    model = tiny("capsnet")
    state = torch.get_rng_state()
    first, again = untrained(model, seed=5), untrained(model, seed=5)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(first.classes.weight, again.classes.weight)
    assert not torch.equal(first.classes.weight, model.classes.weight)


def test_an_image_without_a_label_is_named():
    with pytest.raises(TorchcapsError, match="image 1 has no class"):
        measure_equivariance(tiny("cnn"), noise(2), torch.tensor([[0, 1, 0], [0, 0, 0]]))


def test_the_untrained_twin_of_a_multi_label_model_is_multi_label():
    model = tiny("cnn")
    model.multi_label = True
    assert (untrained(model)(noise(1)).scores.sum() - 1).abs() > 0.1


def test_a_signal_is_stretched_shifted_and_amplified():
    time = torch.arange(101.0) - 50

    def traits(x):
        area = x.sum(2)
        return torch.cat([area / x.amax(2), (x * time).sum(2) / area, x.amax(2)], 1)

    pulse = torch.exp(-((time / 8) ** 2))[None, None]
    moved = measure_equivariance(Known(traits, (1, 101)), pulse, FIRST[:1])
    assert moved.families == ("longer", "shorter", "later", "earlier", "stronger", "weaker")
    assert_allclose(moved.vectors[0], np.kron(np.eye(3), [[1], [-1]]), atol=0.02)
