"""Capsule networks for PyTorch: CapsNet and AR CapsNet."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchcaps.errors import TorchcapsError, TorchcapsWarning

if TYPE_CHECKING:
    from torchcaps import nn, ops
    from torchcaps.checkpoint import load, save
    from torchcaps.models import capsule_loss, create_model, register_model
    from torchcaps.nn import register_routing

# Resolved on first use, so that `torchcaps --help` does not pay for importing torch.
_SUBMODULES = (
    "analysis",
    "checkpoint",
    "comparison",
    "data",
    "export",
    "inference",
    "models",
    "nn",
    "ops",
    "training",
)
_FUNCTIONS = {
    "capsule_loss": "models",
    "create_model": "models",
    "load": "checkpoint",
    "register_model": "models",
    "register_routing": "nn",
    "save": "checkpoint",
}

__all__ = [
    "TorchcapsError",
    "TorchcapsWarning",
    "capsule_loss",
    "create_model",
    "load",
    "nn",
    "ops",
    "register_model",
    "register_routing",
    "save",
]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name in _FUNCTIONS:
        return getattr(import_module(f"{__name__}.{_FUNCTIONS[name]}"), name)
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
