"""The networks, their factory and their loss."""

from torchcaps.models.base import Classifier
from torchcaps.models.loss import capsule_loss
from torchcaps.models.output import Output, Trace
from torchcaps.models.registry import create_model, list_models

__all__ = ["Classifier", "Output", "Trace", "capsule_loss", "create_model", "list_models"]
