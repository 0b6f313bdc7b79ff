"""What the decoder draws from chosen capsules."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchcaps.analysis.inference import (
    array,
    batches,
    check_decoder,
    check_images,
    evaluating,
    for_model,
)
from torchcaps.models import Classifier
from torchcaps.ops.checks import check_shape, check_tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class Reconstruction:
    """B images, each decoded from P capsules in turn.

    Attributes:
        classes: The class that each picture was drawn from [B, P].
        scores: That class's score [B, P].
        pictures: The decoder's pictures [B, P, C, H, W], which may be smaller than the images.
        errors: The mean squared error [B] between each image, at that size, and its pictures
            added and clipped to 1.
    """

    classes: np.ndarray
    scores: np.ndarray
    pictures: np.ndarray
    errors: np.ndarray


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
    parts = []
    with evaluating(model):
        for rows in batches(model, len(images)):
            batch = for_model(model, images[rows])
            out = model(batch)
            chosen = out.scores.argmax(1, keepdim=True) if classes is None else classes[rows]
            chosen = chosen.to(batch.device)
            pictures = torch.stack([model.decode(out.capsules, one) for one in chosen.T], dim=1)
            *_, high, wide = pictures.shape
            error = pictures.sum(1).clamp(max=1) - F.adaptive_avg_pool2d(batch, (high, wide))
            scores = out.scores.gather(1, chosen.long())
            parts.append((chosen, scores, pictures, error.square().mean((1, 2, 3))))
    drawn, lengths, decoded, errors = (array(torch.cat(part)) for part in zip(*parts, strict=True))
    return Reconstruction(classes=drawn, scores=lengths, pictures=decoded, errors=errors)
