"""`fit="content"`, on digits drawn with a thin pen, read by the shipped models."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support.datasets import digits, noise
from support.drawings import drawn

import torchcaps
from torchcaps.checkpoint.shipped import SHIPPED
from torchcaps.data import Preprocessing


def photographed(digit):
    """Pencil on grainy paper, under a slope of light and a shadow, with black specks."""
    random, (y, x) = np.random.default_rng(digit), np.mgrid[:300, :400]
    light = (0.9 - x / 1200) * np.where(y + x / 4 > 230, 0.7, 1)
    pixels = np.asarray(drawn(digit, 255, 140, "L")) * light + random.normal(0, 3, light.shape)
    for row, column in random.integers((5, 150), (290, 250), (6, 2)):
        pixels[row : row + 2, column : column + 2] = 0
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@pytest.fixture(scope="module", params=SHIPPED)
def model(request):
    return torchcaps.load(request.param).eval()


def answers(model, pictures, **settings):
    preprocess = replace(model.preprocess, **settings)
    with torch.no_grad():
        return model(torch.stack([preprocess(each) for each in pictures])).scores.argmax(1).numpy()


@pytest.mark.parametrize(
    "draw",
    [
        drawn,
        photographed,
        lambda digit: drawn(digit, "darkgreen", "white"),
        lambda digit: drawn(digit, "white", "yellow"),
        lambda digit: drawn(digit, (0, 0, 0, 0), "navy", "RGBA"),
    ],
)
def test_thin_digits_off_centre_are_read(model, draw):
    pictures = [draw(digit) for digit in range(10)]
    assert answers(model, pictures, fit="content").tolist() == list(range(10))
    assert (answers(model, pictures) == range(10)).sum() < 5


def test_mnist_digits_survive(model):
    images, labels = digits(100, "test")
    right = (answers(model, images) == labels).sum()
    assert (answers(model, images, fit="content") == labels).sum() >= right - 1
    content = replace(model.preprocess, fit="content")
    for image in images[:20]:
        assert (content(image) - model.preprocess(image)).abs().mean() < 0.03
        torch.testing.assert_close(content(255 - image), content(image), rtol=0, atol=0.005)


def test_digits_that_touch_the_frame_are_read(model):
    images, labels = digits(20, "test")
    cropped = [255 - image[image.any(1)][:, image.any(0)] for image in images]
    assert (answers(model, cropped, fit="content") == labels).all()


def test_ink_gets_mnists_box_and_centre_in_the_polarity_that_was_learned():
    on_dark = Preprocessing((3, 56, 56), fit="content")(drawn(7))
    ink, places = on_dark[0], torch.arange(56.0)
    assert (ink.amax(1) > 0).sum() == 40 and ink.max() == 1
    for profile in (ink.sum(0), ink.sum(1)):
        assert abs(profile @ places / profile.sum() - 28) <= 0.5
    on_light = Preprocessing((3, 56, 56), fit="content", background="light")(drawn(7))
    torch.testing.assert_close(on_light, 1 - on_dark)


def test_blank_and_degenerate_pictures():
    content = Preprocessing((1, 28, 28), fit="content")
    grainy = (200 + noise(1, 90, 90)[0] // 16).astype(np.uint8)
    for blank in (
        Image.new("L", (50, 40), 255),
        Image.new("RGBA", (9, 9)),
        grainy,
        np.ones((1, 1)),
    ):
        assert not content(blank).any()
    dash = np.zeros((30, 30), np.uint8)
    dash[3, 2:20] = 255
    assert (content(dash)[0].amax(0) > 0).sum() == 20


def test_pictures_that_need_it_are_noticed(model):
    preprocess = model.preprocess
    assert all(preprocess.looks_off_centre(preprocess(drawn(digit))) for digit in range(10))
    assert not any(preprocess.looks_off_centre(preprocess(image)) for image in digits(300)[0])
    assert not preprocess.looks_off_centre(preprocess(noise(1, 28, 28)[0]))
    assert not replace(preprocess, background=None).looks_off_centre(preprocess(drawn(0)))


def test_a_blood_smear_is_not_taken_for_ink():
    stained = np.full((28, 28, 3), 230, np.uint8)
    stained[4:9, 4:9] = 120, 60, 170
    for shape, is_ink in ((1, 28, 28), True), ((3, 28, 28), False), ((1, 120, 120), False):
        preprocess = Preprocessing(shape, background="light")
        assert preprocess.looks_off_centre(preprocess(stained)) == is_ink
