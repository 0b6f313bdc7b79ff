"""What the decoder draws from chosen capsules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchcaps.analysis.inference import array, check_decoder, check_images, evaluating, outputs
from torchcaps.devices import host_by_default
from torchcaps.models import Classifier, Output
from torchcaps.models.loss import shrink
from torchcaps.ops.checks import check_shape, check_tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class Reconstruction:
    """B images, each decoded from P capsules in turn.

    Attributes:
        classes: The class that each picture was drawn from [B, P].
        scores: That class's score [B, P].
        pictures: The decoder's pictures [B, P, C, H, W], which may be smaller than the images.
        errors: The mean squared error [B] between each image, at that size, and its pictures
            added and, unless they are signals, clipped to 1.
    """

    classes: np.ndarray
    scores: np.ndarray
    pictures: np.ndarray
    errors: np.ndarray


@host_by_default()
def reconstruct(model: Classifier, images: Tensor, classes: Tensor | None = None) -> Reconstruction:
    """Decodes each image from one capsule at a time.

    Args:
        model: A capsule network with a decoder.
        images: [B, C, H, W] in 0..1.
        classes: Class indices [B], or [B, P] for P pictures of each image, as for overlapping
            digits. By default the longest capsule is decoded.

    Examples:
        >>> from torchcaps import create_model
        >>> model = create_model("capsnet", stem_channels=8, channels=2)
        >>> reconstruct(model, torch.rand(1, 1, 28, 28), torch.tensor([[3, 7]])).pictures.shape
        (1, 2, 1, 28, 28)
    """
    check_decoder(model)
    check_images(model, images)
    if classes is not None:
        check_tensor("classes", classes)
        classes = classes[:, None] if classes.dim() == 1 else classes
        check_shape("classes", classes, (len(images), "P"))
    parts = [
        decode(model, out, batch, None if classes is None else classes[rows])
        for out, batch, rows in outputs(model, images)
    ]
    drawn, lengths, decoded, errors = (array(torch.cat(part)) for part in zip(*parts, strict=True))
    return Reconstruction(classes=drawn, scores=lengths, pictures=decoded, errors=errors)


def decode(
    model: Classifier, out: Output, images: Tensor, classes: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The fields of `Reconstruction` for one batch, on its device."""
    assert out.capsules is not None
    chosen = out.scores.argmax(1, keepdim=True) if classes is None else classes.to(images.device)
    with evaluating(model):
        pictures = torch.stack([model.decode(out.capsules, one) for one in chosen.T], dim=1)
    added = pictures.sum(1) if model.config.dims == 1 else pictures.sum(1).clamp(max=1)
    error = added - shrink(images, pictures.shape[3:])
    return chosen, out.scores.gather(1, chosen.long()), pictures, error.square().flatten(1).mean(1)


def mean_picture_error(images: np.ndarray, classes: Sequence[object]) -> float:
    """The mean squared error of drawing each image as its class's mean: the variance within them.

    It is the unbiased estimate, as a few images lie too close to their own mean. If no class has
    two images, all count as one class; a single image gives NaN.
    """
    index = np.unique(np.array(classes), return_inverse=True)[1]
    index = index if index.max() + 1 < len(index) else 0 * index
    members = [images[index == each] for each in range(index.max() + 1)]
    total = sum(len(each) * float(each.var(axis=0).mean()) for each in members)
    return total / (len(images) - len(members)) if len(images) > 1 else math.nan
