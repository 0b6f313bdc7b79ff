"""Dropout whose mask is a hash of each element's index."""

import torch
from torch import Tensor

FRACTION_BITS = 24


def threshold(p: float) -> int:
    """An element is dropped if the top bits of its hash are below this."""
    return min(round(p * 2**FRACTION_BITS), 2**FRACTION_BITS - 1)


def drop(x: Tensor, key: Tensor, p: float) -> Tensor:
    """Zeroes elements with chance p and scales the rest by 1 / (1 − p); `key` is two numbers."""
    first, second = key.int()
    index = torch.arange(x.numel(), device=x.device).int()
    bits = _mix(_mix(index + first) ^ second)
    kept = _shift(bits, 32 - FRACTION_BITS) >= threshold(p)
    return x * kept.view(x.shape) * (1 / (1 - p))


def _mix(x: Tensor) -> Tensor:
    """The finaliser of MurmurHash3, with int32 standing in for unsigned numbers."""
    x = (x ^ _shift(x, 16)) * (0x85EBCA6B - 2**32)
    x = (x ^ _shift(x, 13)) * (0xC2B2AE35 - 2**32)
    return x ^ _shift(x, 16)


def _shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & (2 ** (32 - bits) - 1)
