"""Narrow versions of every network."""

from torchcaps import create_model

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
