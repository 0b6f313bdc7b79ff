"""Running a model for analysis: in small batches, at full precision, and leaving it unchanged."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from torchcaps.errors import TorchcapsError
from torchcaps.inference import scoring
from torchcaps.inference.precision import computing_in
from torchcaps.models import Classifier, Output
from torchcaps.ops.checks import check_floating, check_shape, check_tensor
from torchcaps.ops.labels import to_multi_hot
from torchcaps.ops.precision import at_least_float32

Progress = Callable[[int], object] | None


@contextmanager
def evaluating(model: Classifier) -> Iterator[None]:
    """What `scoring.forward_batches` runs a model in, for calls other than `model(images)`."""
    with scoring.evaluating(model), computing_in("float32", next(model.parameters()).device):
        yield


def batches(model: Classifier, count: int) -> Iterator[slice]:
    size = scoring.capped_batch_size(model)
    return (slice(start, start + size) for start in range(0, count, size))


def outputs(model: Classifier, images: Tensor) -> Iterator[tuple[Output, Tensor, slice]]:
    """For each batch: the output, the images on the model's device, and their rows."""
    return scoring.forward_batches(model, ((images[r], r) for r in batches(model, len(images))))


def for_model(model: Classifier, images: Tensor) -> Tensor:
    """The images on the model's device, in its dtype."""
    return images.to(next(model.parameters()))


def array(tensor: Tensor) -> np.ndarray:
    """A result as a NumPy array; half precision is widened."""
    tensor = tensor.detach().cpu()
    return (at_least_float32(tensor) if tensor.is_floating_point() else tensor).numpy()


def check_images(model: Classifier, images: Tensor) -> None:
    """Raises unless these are one or more images of the model's shape."""
    check_tensor("images", images)
    check_floating("images", images)
    check_shape("images", images, ("B", *model.config.input_shape))
    if len(images) == 0:
        raise TorchcapsError("images: expected at least one, received none")


def present_classes(model: Classifier, images: Tensor, labels: Tensor) -> np.ndarray:
    """Checks images and their labels, and returns the labels as bool [B, J]."""
    check_images(model, images)
    check_tensor("labels", labels)
    like = torch.empty(len(images), model.config.num_classes)
    return array(to_multi_hot("labels", labels.cpu(), like)) > 0.5


def check_decoder(model: Classifier) -> None:
    """Raises unless the model can draw pictures."""
    if model.decoder is None:
        raise TorchcapsError(f"this {model.name} has no decoder")


def mean_of_known(values: np.ndarray, axis: int | None = 0) -> np.ndarray:
    """The mean of what is not NaN; NaN, with no warning, where nothing is."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=axis) / np.sum(~np.isnan(values), axis=axis)
