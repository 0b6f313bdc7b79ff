"""Narrow versions of every network."""

import torch

from torchcaps import create_model, nn, register_model

_DECODER = {"decoder_hidden": (16, 16)}
NARROW = {
    "capsnet": {"stem_channels": 8, "channels": 2, **_DECODER},
    "ar-capsnet": {"stem_channels": 8, "channels": 2, "primary_size": 4, "depth": 2, **_DECODER},
    "ar-capsnet-small": {
        "stem_channels": 4,
        "channels": 2,
        "primary_size": 4,
        "depth": 2,
        **_DECODER,
    },
    "capsnet-small": {"stem_channels": 4, "channels": 2, **_DECODER},
    "cnn-small": {"stem_channels": 4, "hidden": 16},
    "efficient-capsnet": {"stem_channels": 4, "channels": 4, **_DECODER},
    "capsule-head": {"stem_channels": 4, "channels": 2, "primary_size": 8},
    "pooled-head": {"stem_channels": 4, "heads": 2},
    "cnn": {"stem_channels": 4, "hidden": 16},
}


def narrow(name, *arguments, **options):
    return create_model(name, *arguments, **{**NARROW[name], **options})


def register_own_head():
    """A user's network around a `CapsuleHead` with its defaults. Stored runs depend on it."""

    @register_model("own-head")
    def build(shape, classes):
        stem = torch.nn.Conv2d(shape[0], 4, 3, stride=2)
        return torch.nn.Sequential(stem, torch.nn.ReLU(), nn.CapsuleHead(4, classes))
