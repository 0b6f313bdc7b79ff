"""The training loss of every network."""

import torch.nn.functional as F
from torch import Tensor

from torchcaps.models.output import Output
from torchcaps.ops import margin_loss
from torchcaps.ops.checks import check_floating, check_shape
from torchcaps.ops.labels import to_multi_hot
from torchcaps.ops.precision import at_least_float32


def capsule_loss(
    out: Output,
    images: Tensor,
    labels: Tensor,
    *,
    m_plus: float = 0.9,
    m_minus: float = 0.1,
    absent_weight: float | None = None,
    reconstruction_weight: float | None = None,
    targets: Tensor | None = None,
) -> Tensor:
    """A model's loss, averaged over the batch.

        margin_loss(scores, labels) + reconstruction_weight · Σ_pixels (reconstruction − target)²

    The second term is left out when `out` has no reconstruction. For the CNN the loss is
    cross-entropy; with multi-hot labels, binary cross-entropy summed over classes.

    Args:
        out: What `model(images, labels)` returned.
        images: The model's input [B, C, H, W].
        labels: Class indices [B], or multi-hot [B, J].
        m_plus: The score above which a present class costs nothing.
        m_minus: The score below which an absent class costs nothing.
        absent_weight: The weight of absent classes. By default the model's: 0.5 for up to ten.
        reconstruction_weight: By default the model's: 0.0005 for CapsNet, and 0.3 / pixels for
            AR CapsNet.
        targets: What to reconstruct in place of `images`: [B, C, H, W], or [B, P, C, H, W] after
            `model(images, objects=...)`. It is resized if the decoder draws a smaller picture.

    Examples:
        >>> import torch
        >>> from torchcaps import create_model
        >>> model = create_model("capsnet")
        >>> images, labels = torch.rand(2, 1, 28, 28), torch.tensor([3, 7])
        >>> capsule_loss(model(images, labels), images, labels).backward()
    """
    batch = max(out.scores.shape[0], 1)
    if out.logits is not None:
        return _cross_entropy(at_least_float32(out.logits), labels) / batch
    absent: float | Tensor = 0.5 if out.absent_weight is None else out.absent_weight.unsqueeze(1)
    absent = absent if absent_weight is None else absent_weight
    loss = margin_loss(out.scores, labels, m_plus=m_plus, m_minus=m_minus, absent_weight=absent)
    if out.reconstruction is None:
        return loss
    weight = out.reconstruction_weight if reconstruction_weight is None else reconstruction_weight
    if weight is None:
        raise ValueError("reconstruction_weight: expected a number, as `out` carries none")
    name, target = ("images", images) if targets is None else ("targets", targets)
    error = at_least_float32(out.reconstruction) - _resized(name, target, out.reconstruction)
    return loss + (weight * error.square().flatten(1).sum(1)).sum() / batch


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    present = to_multi_hot("labels", labels, logits)
    if labels.dim() == 2:
        return F.binary_cross_entropy_with_logits(logits, present, reduction="sum")
    return -(present * logits.log_softmax(1)).sum()


def _resized(name: str, target: Tensor, like: Tensor) -> Tensor:
    check_floating(name, target)
    check_shape(name, target, (*like.shape[:-2], "H", "W"))
    if target.shape == like.shape:
        return target
    size = like.shape[-2], like.shape[-1]
    return F.adaptive_avg_pool2d(target.flatten(0, -4), size).reshape(like.shape)
