import pytest
import torch
from support.analysis import blob, centre, noise

from torchcaps.data.transforms import warping
from torchcaps.data.transforms.warping import warp


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, (6, -4)),
        ({"right": 3, "down": -2}, (9, -6)),
        ({"rotation": 90}, (-4, -6)),
        ({"scale": 1.5}, (9, -6)),
        ({"shear": 0.5}, (8, -4)),
    ],
)
def test_a_dot_on_an_oblong_image_lands_where_geometry_says(change, expected):
    moved = warp(blob(6, -4, size=(30, 47))[None], **change)
    assert [value.item() for value in centre(moved)] == pytest.approx(expected, abs=0.01)


def test_whole_shifts_copy_pixels_and_repeat_the_edge():
    images = noise(2)
    moved = warp(images, right=torch.tensor([2, 0]))
    torch.testing.assert_close(moved[0, ..., 2:], images[0, ..., :-2])
    torch.testing.assert_close(moved[0, ..., 0], images[0, ..., 0])
    torch.testing.assert_close(moved[1], images[1])


def test_a_small_turn_keeps_the_contrast_of_fine_strokes():
    stripes = (torch.arange(28) % 4 < 2).float().expand(1, 1, 28, 28)
    turned = warp(stripes, rotation=5)
    assert turned.min() == 0 and turned.max() == 1
    assert turned.std() > 0.85 * stripes.std()  # Bilinear sampling keeps 0.82.


@pytest.mark.parametrize("cubic", [False, True])
def test_a_device_without_border_padding_gets_the_same_images(monkeypatch, cubic):
    images, amounts = noise(2), {"right": 9.3, "rotation": 25, "scale": 0.8, "cubic": cubic}
    expected, sampler = warp(images, **amounts), torch.grid_sampler

    def bilinear_with_zeros(images, grid, mode, padding, corners):
        assert mode == padding == 0
        return sampler(images, grid, mode, padding, corners)

    monkeypatch.setattr(warping, "_FULL_SAMPLERS", ())
    monkeypatch.setattr(torch, "grid_sampler", bilinear_with_zeros)
    with torch.device("meta"):
        torch.testing.assert_close(warp(images, **amounts), expected)
    assert warp(images.to("meta"), down=torch.ones(2, dtype=torch.float64), **amounts).is_meta
