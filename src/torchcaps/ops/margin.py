"""The classification loss of both networks."""

from torch import Tensor

from torchcaps.ops.checks import check_floating, check_shape
from torchcaps.ops.labels import to_multi_hot
from torchcaps.ops.precision import at_least_float32


def margin_loss(
    scores: Tensor,
    target: Tensor,
    *,
    m_plus: float = 0.9,
    m_minus: float = 0.1,
    absent_weight: float | Tensor = 0.5,
) -> Tensor:
    """The margin loss, summed over classes and averaged over the batch (0 for an empty one).

        T · max(0, m_plus − score)² + absent_weight · (1 − T) · max(0, score − m_minus)²

    Args:
        scores: [B, J], each class capsule's length.
        target: Class indices [B], or multi-hot [B, J]. T is 1 for each class present.
        m_plus: The score above which a present class costs nothing.
        m_minus: The score below which an absent class costs nothing.
        absent_weight: The weight of the absent classes: a number, or a tensor that
            broadcasts to [B, J].

    Examples:
        >>> import torch
        >>> margin_loss(torch.tensor([[0.5, 0.3]]), torch.tensor([0]))
        tensor(0.1800)
    """
    check_floating("scores", scores)
    check_shape("scores", scores, ("B", "J"))
    scores = at_least_float32(scores)
    present = to_multi_hot("target", target, scores)
    too_short = present * (m_plus - scores).relu().square()
    too_long = (1 - present) * (scores - m_minus).relu().square()
    return (too_short + absent_weight * too_long).sum() / max(scores.shape[0], 1)
