"""A user's network may end in logits, or in numbers that are scores already."""

import pytest
import torch
from torch.testing import assert_close

from torchcaps import TorchcapsError, create_model, ops, register_model
from torchcaps.checkpoint.migration import upgraded_options

ENDINGS = {
    "lengths": lambda x: ops.squash(x).norm(dim=2),
    "roots": lambda x: (ops.squash(x).square().sum(2) + 1e-9).sqrt(),
    "sigmoid": lambda x: x.sum(2).sigmoid(),
    "softmax": lambda x: x.sum(2).softmax(1),
    "small logits": lambda x: 0.5 + x.sum(2) / 5,
    "long": lambda x: x.norm(dim=2),
    "log-softmax": lambda x: x.sum(2).log_softmax(1),
}


class Ending(torch.nn.Linear):
    def __init__(self, shape, classes, ending="lengths"):
        super().__init__(16, 4 * classes)
        self.ending = ENDINGS[ending]

    def forward(self, images):
        return self.ending(super().forward(images.flatten(1)).unflatten(1, (-1, 4)))


def build(ending, **options):
    register_model("ending")(Ending)
    return create_model("ending", (1, 4, 4), 2, ending=ending, **options)


@pytest.mark.parametrize("ending", ["lengths", "roots", "sigmoid", "softmax"])
def test_scores_are_taken_as_they_are(ending):
    model, images = build(ending), torch.rand(3, 1, 4, 4)
    assert_close(model(images).scores, model.network(images))
    assert model.loss == ("cross-entropy" if ending == "softmax" else "margin")
    assert model.excludes_classes == (ending == "softmax")


@pytest.mark.parametrize("ending", ["small logits", "long", "log-softmax"])
def test_what_can_leave_0_to_1_is_logits(ending):
    model, images = build(ending), torch.rand(3, 1, 4, 4)
    assert_close(model(images).logits, model.network(images))


@pytest.mark.parametrize("ending", ["long", "log-softmax"])
def test_logits_of_one_sign_cannot_give_several_labels(ending):
    model = build(ending)
    model.multi_label = True
    with pytest.raises(TorchcapsError, match="never change their sign"):
        model(torch.rand(3, 1, 4, 4))


def test_a_stored_run_keeps_its_reading():
    model, images = build("lengths", **upgraded_options("ending", {})), torch.rand(3, 1, 4, 4)
    assert_close(model(images).scores, model.network(images).softmax(1))
