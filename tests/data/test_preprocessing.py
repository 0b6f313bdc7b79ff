import json

import numpy as np
import pytest
import torch
from PIL import Image
from support.datasets import digits, noise, write_class_folders

from torchcaps import TorchcapsError
from torchcaps.data import Preprocessing, load_data, read_image

SAVED = {
    "version": 1,
    "shape": [3, 4, 6],
    "fit": "pad",
    "pixel_range": [-1.0, 1.0],
    "pixel_type": None,
    "extrapolate": False,
    "windows": False,
    "background": "light",
    "clip": True,
}


def test_the_saved_form_is_fixed():
    settings = Preprocessing((3, 4, 6), fit="pad", pixel_range=(-1, 1), background="light")
    assert json.loads(json.dumps(settings.to_dict())) == SAVED
    assert Preprocessing.from_dict(SAVED) == settings


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "newer"),
        ({"gamma": 2.2}, "newer"),
        ({"shape": [28, 28]}, "shape"),
        ({"shape": [3, 10**6, 10**6]}, "limit"),
        ({"fit": "zoom"}, "fit"),
        ({"pixel_range": [1, 1]}, "pixel_range"),
        ({"background": 0}, "background"),
    ],
)
def test_bad_saved_settings_are_refused(change, cause):
    with pytest.raises(TorchcapsError, match=cause):
        Preprocessing.from_dict(SAVED | change)


@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
def test_prediction_sees_what_training_saw(tmp_path, fit):
    images = [noise(1, 20, 31, 3)[0], noise(1, 9, 7)[0], noise(1, 12, 12, 4)[0]]
    data = load_data(write_class_folders(tmp_path, images, "aab"), fit=fit)
    assert data.preprocessing.shape == (3, 12, 12)
    for index in range(3):
        picture = read_image(tmp_path / data.train.name(index))
        assert torch.equal(data.preprocessing(picture), data.train.images([index])[0])


def test_the_three_fits():
    bar = np.tile(np.array([0, 0, 255, 255, 255, 255, 0, 0], np.uint8), (4, 1))
    bar[[0, -1]] = 0
    assert torch.equal(
        Preprocessing((1, 4, 4), fit="crop")(bar)[0], torch.tensor(bar[:, 2:6]) / 255
    )
    padded = Preprocessing((1, 8, 8), fit="pad")(255 - bar)[0]
    assert torch.equal(padded, torch.tensor(255 - np.pad(bar, ((2, 2), (0, 0)))) / 255)
    stretched = Preprocessing((1, 16, 8))(bar)[0]
    assert stretched[8].tolist() == [0, 0, 1, 1, 1, 1, 0, 0]
    assert (stretched[:, 3] > 0.5).sum() == 8


@pytest.mark.parametrize("trained", [(0, 1), (0, 255)])
def test_arrays_of_any_usual_scale_and_layout(trained):
    image = noise(1, 10, 12, 3)[0]
    preprocess = Preprocessing((3, 5, 6), pixel_range=trained)
    expected = preprocess(Image.fromarray(image))
    for form in (image, image / 255, image * 1.0, torch.tensor(image).permute(2, 0, 1) / 255):
        assert torch.equal(preprocess(form), expected)


def test_colour_becomes_luma_and_grey_is_repeated():
    green = Image.new("RGB", (2, 2), (0, 255, 0))
    assert Preprocessing((1, 2, 2))(green)[0, 0, 0] == pytest.approx(0.587, abs=0.002)
    assert Preprocessing((3, 2, 2))(np.full((2, 2), 51, np.uint8)).unique() == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (np.full((8, 8), np.nan), "NaN"),
        (np.linspace(-1, 1, 64).reshape(8, 8), "from -1 to 1"),
        (np.full((8, 8), 3000.0), "3000"),
        (np.zeros((5, 8, 8)), "5 channels"),
        (np.zeros((0, 8)), "no pixels"),
        ("a.png", "must be numbers"),
    ],
)
def test_unusable_images_are_refused(image, cause):
    with pytest.raises(TorchcapsError, match=cause):
        Preprocessing((1, 8, 8))(image)


def test_inverted_pictures_are_noticed_and_can_be_undone():
    images, labels = digits(50)
    for trained, other in ((images, 255 - images), (255 - images, images)):
        preprocess = load_data((trained, labels)).preprocessing
        assert not any(preprocess.looks_inverted(preprocess(image)) for image in trained)
        assert all(preprocess.looks_inverted(preprocess(image)) for image in other)
        assert torch.equal(preprocess(other[0], invert=True), preprocess(trained[0]))
    dark = load_data((images, labels)).preprocessing
    assert dark.looks_inverted(dark((255 - images[0]) // 2))  # a dim photograph of paper


def test_photographs_have_no_background():
    preprocess = load_data((noise(20), np.arange(20) % 2)).preprocessing
    assert preprocess.background is None
    assert not preprocess.looks_inverted(torch.ones(1, 8, 8))
