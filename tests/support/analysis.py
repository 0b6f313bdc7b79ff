"""Tiny networks, and networks whose answers are known, for the analyses."""

import math

import numpy as np
import torch

from torchcaps import create_model, nn, register_model
from torchcaps.checkpoint import save
from torchcaps.models import Classifier, Output, Trace
from torchcaps.models.config import Config

_CAPSULES = {"stem_channels": 3, "channels": 2, "primary_size": 4, "capsule_size": 6}
_TINY = {
    "capsnet": _CAPSULES | {"decoder_hidden": (16, 16)},
    "ar-capsnet": _CAPSULES | {"decoder_hidden": (16, 16)},
    "ar-capsnet-small": _CAPSULES | {"decoder_hidden": (16, 16)},
    "capsnet-small": _CAPSULES | {"decoder_hidden": (16, 16)},
    "efficient-capsnet": _CAPSULES | {"decoder_hidden": (16, 16)},
    "cnn": {"stem_channels": 4, "hidden": 24},
}


def tiny(name, shape=(1, 16, 16), classes=3, **options):
    torch.manual_seed(0)
    return create_model(name, shape, classes, **_TINY[name] | options).eval()


def noise(count, shape=(1, 16, 16)):
    return torch.rand(count, *shape, generator=torch.Generator().manual_seed(1))


def saved(folder, model, *, names=None, multi_label=False):
    model.class_names, model.multi_label = list(names or model.class_names), multi_label
    save(model, folder)
    return folder


def labelled_noise(count, names, shape=(1, 16, 16)):
    """A test split in which the classes take turns."""
    return {"test": (noise(count, shape), [str(name) for name in np.resize(names, count)])}


def blob(right=0.0, down=0.0, size=(41, 41)):
    """An image [1, H, W] of a soft dot, this far from the centre."""
    y, x = _coordinates(size)
    return torch.exp(-((x - right) ** 2 + (y - down) ** 2) / 3)[None]


def centre(images):
    """How far the ink of each image lies right of and below the centre."""
    y, x = _coordinates(images.shape[-2:])
    ink = images.sum((1, 2, 3))
    return (images * x).sum((1, 2, 3)) / ink, (images * y).sum((1, 2, 3)) / ink


def _coordinates(size):
    y, x = (torch.arange(side) - (side - 1) / 2 for side in size)
    return y[:, None], x


class Known(Classifier):
    """Scores or features that are a given function of the images."""

    name = "known"

    def __init__(self, function, shape=(1, 41, 41), classes=2):
        super().__init__(Config(input_shape=shape, num_classes=classes))
        self.function, self.decoder = function, None
        self.placement = torch.nn.Parameter(torch.zeros(()))

    def forward(self, images):
        return Output(self.function(images))

    def trace(self, images, couplings=True):
        return Trace(None, self.function(images), ())


def own(build, shape=(1, 16, 16), classes=3):
    """A user's network, from a function of the input's shape and the number of classes."""
    register_model("analysed", title="Net of my own")(build)
    torch.manual_seed(0)
    return create_model("analysed", shape, classes).eval()


class Apply(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def linear(shape, classes):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(math.prod(shape), classes))


def stacked(shape, classes):
    """Two routed layers on a 16×16 image, of which the first is convolutional."""
    return torch.nn.Sequential(
        nn.PrimaryCapsules(shape[0], 2, 4, kernel_size=4),
        nn.ConvCapsules(2, 4, 2, 4, kernel_size=3, stride=2, padding="valid", routing="em"),
        nn.DenseCapsules(3 * 3 * 2, 4, classes, 6, routing="class-attention", matrices=2),
    )
