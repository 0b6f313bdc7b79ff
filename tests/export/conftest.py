import pytest
import torch

from torchcaps import create_model
from torchcaps.models import list_models

SHAPE = (3, 25, 22)
DECODER = {"decoder_hidden": (4, 4), "channels": 2, "primary_size": 4, "capsule_size": 4}
SMALL = {
    "capsnet": DECODER | {"bias": True, "leaky": True},
    "ar-capsnet": DECODER | {"depth": 2, "dropout": 0.0},
    "ar-capsnet-small": DECODER | {"dropout": 0.0},
    "capsnet-small": DECODER,
    "cnn-small": {"hidden": 8, "dropout": 0.0},
    "efficient-capsnet": DECODER | {"momentum": 1.0},
    "capsule-head": {"channels": 2, "primary_size": 4, "capsule_size": 4},
    "pooled-head": {"heads": 2, "head_size": 4},
    "cnn": {"hidden": 8, "dropout": 0.0},
}


def small_model(name):
    """A narrow model in evaluation mode, with no bias or batch norm left at its neutral start."""
    model = create_model(
        name, SHAPE, 3, **({"stem_channels": 4} | SMALL[name] if name in SMALL else {})
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
        model(torch.rand(4, *SHAPE))
    return model.eval()


@pytest.fixture(params=list_models())
def model(request):
    return small_model(request.param)


@pytest.fixture
def capsnet():
    return small_model("capsnet")


@pytest.fixture
def images():
    return torch.rand(3, *SHAPE, generator=torch.Generator().manual_seed(1))
