"""Running a model for analysis: in small batches, at full precision, and leaving it unchanged."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from torchcaps.errors import TorchcapsError
from torchcaps.inference import scoring
from torchcaps.models import Classifier
from torchcaps.ops.checks import check_floating, check_shape, check_tensor
from torchcaps.ops.labels import to_multi_hot
from torchcaps.ops.precision import at_least_float32, without_autocast

Progress = Callable[[int], object] | None

_LARGEST_BATCH = 128
_MAX_BATCH_VALUES = 2**21


@contextmanager
def evaluating(model: Classifier) -> Iterator[None]:
    """Evaluation mode without gradients, and also without the caller's autocast."""
    with scoring.evaluating(model), without_autocast(next(model.parameters())):
        yield


def batches(model: Classifier, count: int) -> Iterator[slice]:
    """Slices of nearly equal length that cover `count` images."""
    fitting = _MAX_BATCH_VALUES // math.prod(model.config.input_shape)
    size = math.ceil(count / math.ceil(count / max(1, min(_LARGEST_BATCH, fitting))))
    for start in range(0, count, size):
        yield slice(start, start + size)


def for_model(model: Classifier, images: Tensor) -> Tensor:
    """The images on the model's device, in its dtype."""
    return images.to(next(model.parameters()))


def array(tensor: Tensor) -> np.ndarray:
    """A result as a NumPy array; half precision is widened."""
    return (
        (at_least_float32(tensor) if tensor.is_floating_point() else tensor).detach().cpu().numpy()
    )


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
    like = torch.empty(len(images), model.config.num_classes, device="cpu")
    return array(to_multi_hot("labels", labels.cpu(), like)) > 0.5


def check_decoder(model: Classifier) -> None:
    """Raises unless the model can draw pictures."""
    if model.decoder is None:
        raise TorchcapsError(f"this {model.name} has no decoder")


def mean_of_known(values: np.ndarray, axis: int | None = 0) -> np.ndarray:
    """The mean of what is not NaN; NaN, with no warning, where nothing is."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=axis) / np.sum(~np.isnan(values), axis=axis)
