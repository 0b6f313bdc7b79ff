"""Argument checks whose errors give the expected and the received."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchcaps.ops.precision import autocast_is_on


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, received {type(value).__name__}")
    if value.layout != torch.strided:
        raise TypeError(f"{name}: expected a dense tensor, received layout {value.layout}")


def check_floating(name: str, tensor: Tensor) -> None:
    check_tensor(name, tensor)
    if not tensor.is_floating_point():
        raise TypeError(f"{name}: expected a floating-point dtype, received {tensor.dtype}")


def check_shape(name: str, tensor: Tensor, expected: Sequence[int | str]) -> None:
    """Checks each size. A letter stands for any size, and a leading "..." for any more axes."""
    open_ended = bool(expected) and isinstance(expected[0], str) and expected[0] == "..."
    sizes = expected[1:] if open_ended else expected
    fits = tensor.dim() >= len(sizes) if open_ended else tensor.dim() == len(sizes)
    for axis in range(-len(sizes) if fits else 0, 0):
        fits = fits and (isinstance(sizes[axis], str) or sizes[axis] == tensor.shape[axis])
    if not fits:
        wanted = ", ".join(map(str, expected))
        raise ValueError(f"{name}: expected shape [{wanted}], received {list(tensor.shape)}")


def check_device(name: str, tensor: Tensor, like: Tensor) -> None:
    if tensor.device != like.device:
        raise ValueError(f"{name}: expected device {like.device}, received {tensor.device}")


def check_alike(name: str, tensor: Tensor, like: Tensor) -> None:
    """Checks for `like`'s device and dtype. Under autocast, dtypes below float64 may mix."""
    check_floating(name, tensor)
    check_device(name, tensor, like)
    may_mix = autocast_is_on(like) and torch.float64 not in (tensor.dtype, like.dtype)
    if tensor.dtype != like.dtype and not may_mix:
        raise TypeError(f"{name}: expected dtype {like.dtype}, received {tensor.dtype}")


def check_counts(minimum: int = 1, /, **counts: object) -> None:
    """Checks that each keyword is a whole number of at least `minimum`."""
    for name, count in counts.items():
        if isinstance(count, bool) or not isinstance(count, int) or count < minimum:
            raise ValueError(
                f"{name}: expected a whole number of at least {minimum}, received {count!r}"
            )


def check_mask(mask: Tensor | None, shape: Sequence[int], like: Tensor) -> None:
    """Checks for None, or for booleans of this shape on `like`'s device."""
    if mask is None:
        return
    check_tensor("mask", mask)
    check_device("mask", mask, like)
    check_shape("mask", mask, shape)
    if mask.dtype != torch.bool:
        raise TypeError(
            f"mask: expected dtype torch.bool, received {mask.dtype}; "
            "convert it to torch.bool, false for padding"
        )
