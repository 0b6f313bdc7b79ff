import itertools

import pytest
import torch

from torchcaps import TorchcapsError
from torchcaps.data import augment

EVERYTHING = {
    "shift": 2,
    "rotation": 20.0,
    "scale": 0.2,
    "shear": 0.2,
    "elastic": 1.0,
    "flip": True,
}


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def test_shifts_are_exact_and_cover_the_range():
    image = torch.rand(3, 7, 9, generator=seeded())
    shifted = augment(image.expand(200, -1, -1, -1), shift=1, generator=seeded())
    expected = {
        image[:, (torch.arange(7) + y).clamp(0, 6)][..., (torch.arange(9) + x).clamp(0, 8)]
        .numpy()
        .tobytes()
        for y, x in itertools.product((-1, 0, 1), repeat=2)
    }
    assert {one.numpy().tobytes() for one in shifted} == expected


def test_nothing_changes_unless_asked():
    images = torch.rand(8, 1, 5, 5, generator=seeded())
    assert torch.equal(augment(images, generator=seeded()), images)
    flipped = augment(images, flip=True, generator=seeded())
    mirrored = (flipped == images.flip(-1)).flatten(1).all(1)
    assert 0 < mirrored.sum() < 8
    assert torch.equal(flipped[~mirrored], images[~mirrored])


@pytest.mark.parametrize("amounts", [{"shift": 3}, EVERYTHING])
def test_a_light_background_gets_no_dark_border(amounts):
    paper = torch.full((16, 3, 10, 14), 0.9)
    torch.testing.assert_close(augment(paper, **amounts, generator=seeded()), paper)


def moved_spots(**amounts):
    """Where a spot 10 pixels to the right of the centre, and one 10 below it, end up."""
    images = torch.zeros(200, 2, 31, 61)
    images[:, 0, 14:17, 39:42] = images[:, 1, 24:27, 29:32] = 1
    moved = augment(images, **amounts, generator=seeded())
    moved /= moved.sum((2, 3), keepdim=True)
    x, y = torch.arange(61) - 30, torch.arange(31)[:, None] - 15
    return torch.complex((moved * x).sum((2, 3)), (moved * y).sum((2, 3))).T


def spans(values, low, high, slack):
    return abs(values.min() - low) < slack and abs(values.max() - high) < slack


def test_amounts_mean_what_they_say_on_oblong_images():
    right, below = moved_spots(rotation=30)
    assert spans(right.angle().rad2deg(), -30, 30, 1.5)
    assert spans(torch.cat([right, below]).abs(), 10, 10, 0.1)
    right, below = moved_spots(scale=0.2)
    assert spans(right.real, 8, 12, 0.2) and spans(below.imag, 8, 12, 0.2)
    right, below = moved_spots(shear=0.3)
    assert spans(below.real, -3, 3, 0.2) and spans(right.real, 10, 10, 0.01)
    right, _ = moved_spots(shift=2, shear=1e-6)
    assert spans(right.real, 8, 12, 0.01) and spans(right.imag, -2, 2, 0.01)


def test_only_the_given_generator_is_used():
    images, state = torch.rand(4, 1, 8, 8, generator=seeded()), torch.get_rng_state()
    first, again, other = (augment(images, **EVERYTHING, generator=seeded(s)) for s in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("amounts", [{"shift": 2}, EVERYTHING])
@pytest.mark.parametrize("count", [0, 4])
def test_type_and_shape_are_kept(amounts, count):
    images = torch.ones(count, 3, 8, 6, dtype=torch.bfloat16)
    moved = augment(images, **amounts, generator=seeded())
    assert (moved.shape, moved.dtype) == (images.shape, images.dtype)


@pytest.mark.parametrize("amounts", [{"shift": 2}, EVERYTHING])
def test_no_pixel_is_read_back_from_the_device(amounts):
    images = torch.ones(4, 3, 8, 6, device="meta")  # has no values, so reading one would raise
    assert augment(images, **amounts, generator=seeded()).device == images.device


@pytest.mark.parametrize(
    "amounts", [{"shift": -1}, {"shift": 0.1}, {"scale": 1}, {"shear": -1}, {"elastic": -1}]
)
def test_bad_amounts_are_refused(amounts):
    with pytest.raises(TorchcapsError, match=next(iter(amounts))):
        augment(torch.ones(1, 1, 4, 4), **amounts, generator=seeded())


def test_elastic_bends_each_image_smoothly_by_its_amount():
    ramp = torch.arange(33.0).expand(300, 1, 33, 33)
    for images in (ramp, ramp.mT):
        moved = (augment(images, elastic=2, generator=seeded()) - images)[..., 4:-4, 4:-4]
        at_knots = moved[..., 4::8, 4::8]
        assert 1.95 < at_knots.abs().max() <= 2.001 and at_knots.std((2, 3)).mean() > 1
        assert max(moved.diff(dim=2).abs().max(), moved.diff(dim=3).abs().max()) < 1


def test_signals_are_shifted_stretched_amplified_and_never_clipped():
    ramp = torch.arange(-50.0, 51).expand(400, 2, 101)
    moves = augment(ramp, shift_share=0.1, shift=1, generator=seeded())[:, :, 50]
    assert moves.unique().tolist() == list(range(-11, 12)) and moves.diff().eq(0).all()
    assert spans(600 / augment(ramp, scale=0.2, generator=seeded())[:, 0, 80], 16, 24, 0.2)
    assert spans(augment(ramp, gain=0.5, generator=seeded())[:, 0, -1], 25, 75, 0.5)
    assert spans(augment(ramp, elastic=3, generator=seeded())[:, 0, 50], -3, 3, 0.1)
    assert (augment(ramp, noise=2, generator=seeded()) - ramp).std() == pytest.approx(2, 0.02)
    with pytest.raises(TorchcapsError, match="do not apply to signals"):
        augment(ramp, rotation=5, generator=seeded())


def test_volumes_move_whole_along_all_three_axes():
    dot = torch.zeros(300, 2, 5, 7, 9)
    dot[:, :, 2, 3, 4] = 1
    moved = augment(dot, shift=1, generator=seeded())
    assert moved.sum() == 600 and torch.equal(moved[:, 0], moved[:, 1])
    assert len(moved[:, 0].nonzero()[:, 1:].unique(dim=0)) == 27
    pillar = torch.rand(4, 1, 1, 7, 9, generator=seeded()).expand(-1, -1, 5, -1, -1)
    moved = augment(pillar, **EVERYTHING, gain=0.5, generator=seeded())
    assert moved.diff(dim=2).eq(0).all() and moved.max() <= 1 and not torch.equal(moved, pillar)


@pytest.mark.parametrize("shape", [(9,), (8, 6), (4, 8, 6)])
def test_any_axes_on_any_device_whatever_the_default(shape):
    inputs = torch.rand(4, 2, *shape, generator=seeded())
    amounts = {"shift_share": 0.2, "scale": 0.1, "elastic": 1, "gain": 0.1, "noise": 0.1}
    expected, generator = augment(inputs, **amounts, generator=seeded()), seeded()
    with torch.device("meta"):
        assert torch.equal(augment(inputs, **amounts, generator=generator), expected)
    moved = augment(inputs.to("meta", torch.bfloat16), **amounts, generator=generator)
    assert (moved.shape, moved.dtype, moved.is_meta) == (inputs.shape, torch.bfloat16, True)
