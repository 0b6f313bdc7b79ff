import pytest
import torch
from support.analysis import Known, blob, centre

from torchcaps import TorchcapsError
from torchcaps.analysis import measure_robustness, robustness

DOTS = blob(3, -4).expand(8, 1, 41, 41)
FIRST = torch.zeros(8, dtype=torch.long)


def right_if(condition):
    return Known(lambda images: torch.stack([condition(images), ~condition(images)], 1).float())


def test_each_distortion_costs_what_geometry_says():
    amounts = {
        "rotation": [-15, 0, 15],  # The dot's x becomes 3.9, 3 and 1.9,
        "scale": [0.5, 1, 2],  # 1.5, 3 and 6,
        "shear": [-0.5, 0.5],  # 1 and 5,
        "shift": [0, 2 / 41],  # and 1 for the quarter that goes left.
    }
    model = right_if(lambda images: centre(images)[0] > 2)
    found = measure_robustness(model, DOTS, FIRST, amounts=amounts)
    assert {name: curve.tolist() for name, curve in found.accuracy.items()} == {
        "rotation": [1, 1, 0],
        "scale": [0, 1, 1],
        "shear": [0, 1],
        "shift": [1, 0.75],
    }


def test_noise_has_its_deviation_and_stays_in_range():
    grey = torch.full_like(DOTS, 0.5)
    near = right_if(lambda images: (images.std((1, 2, 3)) - 0.1).abs() < 0.01)
    in_range = right_if(lambda images: (images - 0.5).abs().amax((1, 2, 3)) <= 0.5)
    for model, expected in ((near, [0, 1, 0]), (in_range, [1, 1, 1])):
        found = measure_robustness(model, grey, FIRST, amounts={"noise": [0, 0.1, 0.6]})
        assert found.accuracy["noise"].tolist() == expected


def test_the_default_amounts_cost_the_stated_passes():
    counts = []
    model = right_if(lambda images: centre(images)[0] > 2)
    measure_robustness(model, DOTS, FIRST, progress=counts.append)
    assert sum(counts) == 8 * robustness.passes(robustness.default_amounts(model)) == 8 * 31


@pytest.mark.parametrize("amounts", [{"blur": [1]}, {"scale": [0]}, {"shear": [float("nan")]}])
def test_bad_amounts_are_named(amounts):
    with pytest.raises(TorchcapsError, match=next(iter(amounts))):
        measure_robustness(Known(None), DOTS, FIRST, amounts=amounts)


def test_signals_are_shifted_stretched_and_amplified_but_never_clipped():
    pulse = torch.zeros(8, 1, 101)
    pulse[..., 58:63] = torch.tensor([-1.0, -3, -4, -3, -1])

    def unharmed(x):
        right = ((x.argmin(2) - 60).abs() < 4) & (x.amin(2) < -3)
        return torch.cat([right, ~right], 1).float()

    model = Known(unharmed, (1, 101))
    amounts = {"shift": [0.02, 0.1], "scale": [1.2, 2], "gain": [2, 0.5], "noise": [0.01]}
    found = measure_robustness(model, pulse, FIRST, amounts=amounts)
    assert [curve.tolist() for curve in found.accuracy.values()] == [[1, 0]] * 3 + [[1]]
    with pytest.raises(TorchcapsError, match="received 'rotation'"):
        measure_robustness(model, pulse, FIRST, amounts={"rotation": [5]})


def test_a_volume_moves_within_its_slices():
    volumes = DOTS[:, :, None].repeat(1, 2, 3, 1, 1)
    volumes[:, :, 1] = 0
    moved = robustness.distort(volumes, "scale", 2, 0, None)
    assert not moved[:, :, 1].any()
    assert [x[0].item() for x in centre(moved[:, :, 2])] == pytest.approx([6, -8], abs=0.01)
