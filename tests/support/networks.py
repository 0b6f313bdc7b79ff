"""Narrow versions of every network."""

import torch

from torchcaps import create_model, nn, ops, register_model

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
    return create_model(name, *arguments, **{**NARROW.get(name, {}), **options})


def register_own_head():
    """A user's network around a `CapsuleHead` with its defaults. Stored runs depend on it."""

    @register_model("own-head")
    def build(shape, classes):
        stem = torch.nn.Conv2d(shape[0], 4, 3, stride=2)
        return torch.nn.Sequential(stem, torch.nn.ReLU(), nn.CapsuleHead(4, classes))


def register_own_routed():
    """A user's routing, and a network of the dynamic layers. Stored runs depend on both."""

    @nn.register_routing("own")
    class AgreeWithTheMean(nn.RoutingAlgorithm):
        def forward(self, u, weight, **_):
            votes = torch.einsum("bik,ijkd->bijd", u, weight)
            couplings = torch.einsum("bijd,bjd->bij", votes, votes.mean(1)).softmax(2)
            return ops.squash(torch.einsum("bij,bijd->bjd", couplings, votes)), None, couplings

    @register_model("own-dynamic")
    def build(shape, classes):
        return torch.nn.Sequential(
            nn.PrimaryCapsules(shape[0], 2, 4, kernel_size=5, stride=3),
            nn.ConvDynamicCapsules(2, 4, 2, 4, kernel_size=2, padding="valid", bias=True),
            nn.DynamicCapsules(8, 4, classes, 4, bias=True),
        )
