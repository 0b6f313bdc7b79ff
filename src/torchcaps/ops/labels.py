"""Labels as class indices or as multi-hot rows."""

import torch
from torch import Tensor

from torchcaps.ops.checks import check_device, check_shape, check_tensor


def to_multi_hot(name: str, labels: Tensor, like: Tensor) -> Tensor:
    """Labels [B] or [B, J] as [B, J], 1 for each class present, in the dtype of `like` [B, J]."""
    check_tensor(name, labels)
    check_device(name, labels, like)
    batch, classes = like.shape
    if labels.dim() == 2:
        check_shape(name, labels, (batch, classes))
        _check_range(name, labels, "multi-hot values", 1)
        return labels.to(like.dtype)
    check_shape(name, labels, (batch,))
    if labels.is_floating_point() or labels.dtype == torch.bool:
        raise TypeError(f"{name}: expected integer class indices, received {labels.dtype}")
    _check_range(name, labels, "class indices", classes - 1)
    return torch.zeros_like(like).scatter(1, labels.long().unsqueeze(1), 1.0)


def _check_range(name: str, labels: Tensor, kind: str, highest: int) -> None:
    # Reading a value would stall an accelerator, or break a traced or vectorised call.
    unreadable = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    if unreadable or labels.device.type != "cpu" or labels.numel() == 0:
        return
    low, high = labels.min().item(), labels.max().item()
    if low < 0 or high > highest:
        raise ValueError(f"{name}: expected {kind} from 0 to {highest}, received {low} to {high}")
