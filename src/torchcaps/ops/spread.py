"""The classification loss of EM routing."""

from torch import Tensor

from torchcaps.ops.checks import check_floating, check_shape
from torchcaps.ops.labels import to_multi_hot
from torchcaps.ops.precision import at_least_float32


def spread_loss(activations: Tensor, target: Tensor, margin: float | Tensor = 0.2) -> Tensor:
    """The spread loss, averaged over the batch (0 for an empty one).

        Σ over true classes t and wrong classes j of max(0, margin − (a[t] − a[j]))²

    Args:
        activations: a [B, J].
        target: Class indices [B], or multi-hot [B, J].
        margin: The lead at which a wrong class costs nothing. The paper raises it from 0.2 to 0.9
            during training.

    Examples:
        >>> import torch
        >>> spread_loss(torch.tensor([[0.5, 0.4]]), torch.tensor([0]), margin=0.3)
        tensor(0.0400)
    """
    check_floating("activations", activations)
    check_shape("activations", activations, ("B", "J"))
    a = at_least_float32(activations)
    present = to_multi_hot("target", target, a)
    if target.dim() == 1:
        true, pairs = (present * a).sum(1)[:, None, None], (1 - present)[:, None]
    else:
        true, pairs = a[:, :, None], present[:, :, None] * (1 - present)[:, None]
    return (pairs * (margin - (true - a[:, None])).relu().square()).sum() / max(a.shape[0], 1)
