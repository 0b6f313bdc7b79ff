"""A finished run's scores on its held-out cases, computed once and kept in its folder."""

import hashlib
from contextlib import suppress

import torch
from torch import Tensor

from torchcaps.checkpoint import Run, layout, load
from torchcaps.data import Split
from torchcaps.errors import TorchcapsError
from torchcaps.inference.scoring import score
from torchcaps.messages import reading
from torchcaps.ops.backends import Backend
from torchcaps.progress import ProgressBar
from torchcaps.training.features import features_of
from torchcaps.training.frozen import has_frozen_features

SCORES = "held_out.safetensors"


def held_out_scores(
    run: Run, cases: Split, device: str | torch.device, backend: Backend, *, progress: bool
) -> tuple[Tensor, int]:
    """The scores [N, J], in float32 as `evaluate` gives them, and the count of parameters."""
    with reading(path := run.path / layout.WEIGHTS), path.open("rb") as file:
        weights = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(TorchcapsError, KeyError):
        tensors, notes = layout.read_tensors(run.path / SCORES)
        if notes["weights"] == weights:
            return tensors["scores"].clone(), notes["parameters"]
    model = load(run, device=device, backend=backend)
    if frozen := has_frozen_features(model):  # Other runs share them.
        cases = features_of(cases, model, "float32", progress=progress)
    with ProgressBar("Scoring", len(cases), shown=progress) as bar:
        scores = score(model, cases, progress=bar.advance, from_features=frozen)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    notes = {"weights": weights, "parameters": parameters}
    layout.write_tensors(run.path / SCORES, {"scores": scores}, notes)
    return scores, parameters
