"""Running a model without training it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from torchcaps.checkpoint.model import load
from torchcaps.checkpoint.record import read_record
from torchcaps.checkpoint.shipped import SHIPPED, is_shipped
from torchcaps.data import Preprocessing
from torchcaps.data.readers import can_open
from torchcaps.devices import choose_device
from torchcaps.errors import TorchcapsError
from torchcaps.files import PathLike
from torchcaps.messages import notice
from torchcaps.models import Classifier

THRESHOLD = 0.5  # With several labels, a class is present if its score is above this.


@contextmanager
def evaluating(model: Classifier) -> Iterator[None]:
    """Evaluation mode without gradients; afterwards every layer has its former mode."""
    modes = [(layer, layer.training) for layer in model.modules()]
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for layer, mode in modes:
            layer.training = mode


def opened(
    run: PathLike | Classifier, device: str | torch.device
) -> tuple[Classifier, Preprocessing, torch.device]:
    """The model of a run folder, or a model where it is; its preprocessing; and its device."""
    model = run if isinstance(run, Classifier) else load(run, device=device)
    place = next(model.parameters()).device
    if str(device) != "auto" and choose_device(device).type != place.type:
        raise TorchcapsError(f"the model is on {place}: move it with model.to({str(device)!r})")
    preprocess = model.preprocess or Preprocessing(model.config.input_shape)
    if not isinstance(preprocess, Preprocessing):
        raise TorchcapsError("model.preprocess must be a torchcaps.data.Preprocessing or None")
    return model, preprocess, place


def own_data(run: PathLike | Classifier) -> str:
    """The name or path of the data that a run was trained on, or of a shipped run's sample."""
    if not isinstance(run, Classifier) and is_shipped(run):
        notice("Data: %s; --data names any other.", SHIPPED[str(run)])
        return SHIPPED[str(run)]
    trained_on = {} if isinstance(run, Classifier) else read_record(run).training.get("data")
    source = trained_on.get("source") if isinstance(trained_on, dict) else None
    if not isinstance(source, str):
        raise TorchcapsError("the model's training data is not on record: name some with --data")
    if not can_open(source):
        raise TorchcapsError(
            f"{run} was trained on {source!r}, which is no file or folder here: "
            "name the data with --data"
        )
    notice("Data: %s, as in training.", source)
    return source


def finite(scores: Tensor) -> Tensor:
    """The scores as float32 on the CPU, if they are numbers."""
    if not scores.isfinite().all():
        raise TorchcapsError("the model's scores are NaN: its weights are damaged or diverged")
    return scores.float().cpu()
