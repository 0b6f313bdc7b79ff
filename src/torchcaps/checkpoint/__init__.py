"""Run folders: weights as safetensors and everything else as JSON, never pickle."""

from torchcaps.checkpoint.model import load, save
from torchcaps.checkpoint.record import Run, read_run

__all__ = ["Run", "load", "read_run", "save"]
