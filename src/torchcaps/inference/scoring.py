"""Running a model without training it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchcaps.checkpoint.model import load
from torchcaps.data import Preprocessing, Split
from torchcaps.devices import choose_device, to_device
from torchcaps.errors import TorchcapsError
from torchcaps.files import PathLike
from torchcaps.inference.precision import computing_in
from torchcaps.models import Classifier, Output
from torchcaps.models.base import evaluating

T = TypeVar("T")

_USUAL_BATCH = 128
_MAX_BATCH_VALUES = 2**22


def capped_batch_size(model: Classifier, batch_size: int = _USUAL_BATCH) -> int:
    """Fewer of large inputs, such as volumes, of which the usual batch would take gigabytes."""
    return min(batch_size, _most_in_a_batch(model.config.input_shape))


def _most_in_a_batch(shape: Sequence[int]) -> int:
    return max(1, _MAX_BATCH_VALUES // math.prod(shape))


def forward_batches(
    model: Classifier,
    batches: Iterable[tuple[Tensor, T]],
    precision: str = "float32",
    *,
    from_features: bool = False,
) -> Iterator[tuple[Output, Tensor, T]]:
    """For each (images, anything): the output, the images on the model's device, and that thing.

    A batch above `capped_batch_size` passes through the model in parts. With `from_features`, the
    batches hold what `forward_features` gave.
    """
    weight, run = next(model.parameters()), model.forward_head if from_features else model
    for images, rest in batches:
        images = to_device(images, weight.device) if images.is_cpu else images
        images = images.to(weight)
        # Entered for each batch, so that nothing holds while the caller has control.
        with evaluating(model), computing_in(precision, weight.device):
            parts = [run(part) for part in images.split(_most_in_a_batch(images.shape[1:]))]
        yield parts[0] if len(parts) == 1 else Output._make(map(_joined, *parts)), images, rest


def _joined(*parts: Any) -> Any:
    return torch.cat(parts) if isinstance(parts[0], Tensor) and parts[0].dim() else parts[0]


def score(
    model: Classifier,
    images: Split | Tensor,
    *,
    batch_size: int = _USUAL_BATCH,
    precision: str = "float32",
    progress: Callable[[int], object] | None = None,
    from_features: bool = False,
) -> Tensor:
    """The scores [N, J] as float32 on the CPU. `progress` is called with each batch's size."""
    batch_size = capped_batch_size(model, batch_size)
    batches = (
        images.batches(batch_size)
        if isinstance(images, Split)
        else ((part, part) for part in images.split(batch_size))
    )
    parts = []
    for out, _, _ in forward_batches(model, batches, precision, from_features=from_features):
        parts.append(finite(out.scores))
        if progress:
            progress(len(parts[-1]))
    return torch.cat(parts)


def opened(
    run: PathLike | Classifier, device: str | torch.device
) -> tuple[Classifier, Preprocessing, torch.device]:
    """The model of a run folder, or a model where it is; its preprocessing; and its device."""
    model = run if isinstance(run, Classifier) else load(run, device=device)
    place = next(model.parameters()).device
    if str(device) != "auto" and choose_device(device).type != place.type:
        raise TorchcapsError(f"the model is on {place}: move it with model.to({str(device)!r})")
    return model, preprocessing_of(model), place


def preprocessing_of(model: Classifier) -> Preprocessing:
    preprocess = model.preprocess or Preprocessing(model.config.input_shape)
    if not isinstance(preprocess, Preprocessing):
        raise TorchcapsError("model.preprocess must be a torchcaps.data.Preprocessing or None")
    return preprocess


def finite(scores: Tensor) -> Tensor:
    """The scores as float32 on the CPU, if they are numbers."""
    if not scores.isfinite().all():
        raise TorchcapsError("the model's scores are NaN: its weights are damaged or diverged")
    return scores.float().cpu()
