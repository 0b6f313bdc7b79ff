import numpy as np
import torch
from numpy.testing import assert_allclose
from support.analysis import noise, tiny

from torchcaps.analysis import reconstruct
from torchcaps.analysis.reconstruction import mean_picture_error


@torch.no_grad()
def test_each_object_is_drawn_from_its_own_capsule():
    model, images, classes = tiny("capsnet"), noise(2), torch.tensor([[0, 2], [2, 1]])
    drawn, out = reconstruct(model, images, classes), model(images, objects=classes)
    assert_allclose(drawn.pictures, out.reconstruction, atol=1e-6)
    assert_allclose(drawn.scores, out.scores.gather(1, classes), atol=1e-6)


@torch.no_grad()
def test_the_error_is_taken_at_the_decoders_size():
    model, images = tiny("ar-capsnet", reconstruction_size=(8, 8)), noise(2)
    drawn, out = reconstruct(model, images), model(images)
    error = model.decode(out.capsules) - torch.nn.functional.avg_pool2d(images, 2)
    assert drawn.classes[:, 0].tolist() == out.scores.argmax(1).tolist()
    assert_allclose(drawn.errors, error.square().mean((1, 2, 3)), rtol=1e-5)


def test_the_mean_pictures_error_is_the_variance_within_classes():
    images = np.array([0.0, 2, 10, 14, 100])[:, None, None]
    assert mean_picture_error(images, list("aabbc")) == (2 + 8) / 2
    assert mean_picture_error(images[:2], list("ab")) == 2
    assert np.isnan(mean_picture_error(images[:1], ["a"]))
