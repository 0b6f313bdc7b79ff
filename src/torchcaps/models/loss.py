"""The training loss of every network."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchcaps.models.output import Output
from torchcaps.ops import margin_loss, spread_loss
from torchcaps.ops.checks import check_floating, check_shape
from torchcaps.ops.labels import to_multi_hot
from torchcaps.ops.precision import at_least_float32, without_autocast
from torchcaps.tasks import task_of

_AXES = (("length",), ("H", "W"), ("depth", "H", "W"))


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
    spread_margin: float = 0.9,
) -> Tensor:
    """A model's loss, averaged over the batch.

        margin_loss(scores, labels) + reconstruction_weight · Σ_pixels (reconstruction − target)²

    The second term is left out when `out` has no reconstruction. Where `out` has logits, as the
    CNN's does, the first is cross-entropy, or with multi-hot labels binary cross-entropy summed
    over classes. Where it has activations, as after EM routing, the first is the spread loss.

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
        spread_margin: The spread loss's margin. `train` raises it from 0.2 to 0.9 over the run.

    Examples:
        >>> from torchcaps import create_model
        >>> model = create_model("capsnet")
        >>> images, labels = torch.rand(2, 1, 28, 28), torch.tensor([3, 7])
        >>> capsule_loss(model(images, labels), images, labels).backward()
    """
    batch = max(out.scores.shape[0], 1)
    if out.loss == "cross-entropy":
        loss = _cross_entropy(out, labels) / batch
    elif out.loss == "spread":
        assert out.activations is not None
        loss = spread_loss(out.activations, labels, margin=spread_margin)
    else:
        absent = 0.5 if out.absent_weight is None else out.absent_weight.unsqueeze(1)
        absent = absent if absent_weight is None else absent_weight
        loss = margin_loss(out.scores, labels, m_plus=m_plus, m_minus=m_minus, absent_weight=absent)
    if out.reconstruction is None:
        return loss
    weight = out.reconstruction_weight if reconstruction_weight is None else reconstruction_weight
    if weight is None:
        raise ValueError("reconstruction_weight: expected a number, as `out` carries none")
    name, target = ("images", images) if targets is None else ("targets", targets)
    drawn, dims = at_least_float32(out.reconstruction), images.dim() - 2
    check_floating(name, target)
    check_shape(name, target, (*drawn.shape[:-dims], *_AXES[dims - 1]))
    error = drawn - shrink(target, drawn.shape[-dims:])
    return loss + (weight * error.square().flatten(1).sum(1)).sum() / batch


def _cross_entropy(out: Output, labels: Tensor) -> Tensor:
    assert out.logits is not None
    logits = at_least_float32(out.logits)
    present = to_multi_hot("labels", labels, logits)
    if task_of(labels).multi_label:
        return F.binary_cross_entropy_with_logits(logits, present, reduction="sum")
    return -(present * logits.log_softmax(1)).sum()


def shrink(images: Tensor, size: Sequence[int]) -> Tensor:
    """Adaptive average pooling of the last axes, as one matrix product for each.

    On Apple's GPUs, torch's own takes only sizes that divide the input's.
    """
    with without_autocast(images):
        for axis, new in enumerate(size, start=-len(size)):
            if (old := images.shape[axis]) != new:
                source = torch.arange(old, device=images.device)[:, None]
                cell = torch.arange(new, device=images.device)
                overlaps = ((source + 1) * new > cell * old) & (source * new < (cell + 1) * old)
                shares = overlaps.to(images.dtype) / overlaps.sum(0)
                images = (images.movedim(axis, -1) @ shares).movedim(-1, axis)
    return images
