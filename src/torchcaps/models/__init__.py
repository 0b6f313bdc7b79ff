"""The networks, their registry and their loss."""

import pkgutil
from importlib import import_module

from torchcaps.models.base import Classifier
from torchcaps.models.familiarity import Familiarity
from torchcaps.models.loss import capsule_loss
from torchcaps.models.output import Output, Trace
from torchcaps.models.registry import create_model, list_models, register_model

# Each network's file registers it. The default one leads the list.
for _file in ("capsnet", *(found.name for found in pkgutil.iter_modules(__path__))):
    import_module(f"{__name__}.{_file}")

__all__ = [
    "Classifier",
    "Familiarity",
    "Output",
    "Trace",
    "capsule_loss",
    "create_model",
    "list_models",
    "register_model",
]
