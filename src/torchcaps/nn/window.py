"""The geometry of a sliding window over 1, 2 or 3 axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from torchcaps.ops.checks import check_counts
from torchcaps.ops.convolution.reference import Padding, same_padding

Size = int | Sequence[int]
PaddingRule = Literal["valid", "same"] | int | Sequence[int]


@dataclass(frozen=True)
class Window:
    """A kernel, a stride and a rule for padding, with one entry for each axis."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    margin: tuple[int, ...] | None  # Zeros at both ends; None for "same".

    @classmethod
    def of(cls, dims: int, kernel_size: Size, stride: Size, padding: PaddingRule) -> "Window":
        if dims not in (1, 2, 3):
            raise ValueError(f"dims: expected 1, 2 or 3, received {dims!r}")
        margin: tuple[int, ...] | None
        if not isinstance(padding, str):
            margin = _for_each_axis("padding", padding, dims, minimum=0)
        elif padding in ("valid", "same"):
            margin = (0,) * dims if padding == "valid" else None
        else:
            raise ValueError(f"padding: expected 'valid', 'same' or numbers, received {padding!r}")
        kernel = _for_each_axis("kernel_size", kernel_size, dims)
        return cls(kernel, _for_each_axis("stride", stride, dims), margin)

    @property
    def axes(self) -> tuple[str, ...]:
        """The axes' names, for error messages."""
        return (("length",), ("H", "W"), ("depth", "H", "W"))[len(self.kernel) - 1]

    def padding(self, sizes: Sequence[int]) -> Padding:
        """The zeros around an input of these sizes, which must hold the kernel at least once."""
        if self.margin is None:
            return same_padding(sizes, self.kernel, self.stride)
        smallest = [
            width - 2 * zeros for width, zeros in zip(self.kernel, self.margin, strict=True)
        ]
        if any(size < least for size, least in zip(sizes, smallest, strict=True)):
            raise ValueError(f"input: expected a size of at least {smallest}, received {[*sizes]}")
        return tuple((zeros, zeros) for zeros in self.margin)

    def output_size(self, sizes: Sequence[int]) -> tuple[int, ...]:
        axes = zip(sizes, self.padding(sizes), self.kernel, self.stride, strict=True)
        return tuple((size + sum(zeros) - width) // step + 1 for size, zeros, width, step in axes)

    def unfold(self, u: Tensor) -> Tensor:
        """Capsules [B, *size, M, K] as [B, *size', *kernel, M, K], with zeros outside the map."""
        padding = self.padding(u.shape[1:-2])
        u = F.pad(u, [0, 0, 0, 0, *(amount for pair in reversed(padding) for amount in pair)])
        for axis, (width, step) in enumerate(zip(self.kernel, self.stride, strict=True), start=1):
            u = u.unfold(axis, width, step)
        return u.movedim((len(padding) + 1, len(padding) + 2), (-2, -1))

    def __str__(self) -> str:
        return f"kernel_size={self.kernel}, stride={self.stride}, padding={self.margin or 'same'}"


def _for_each_axis(name: str, value: Size, dims: int, minimum: int = 1) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,) * dims
    if len(values) != dims:
        raise ValueError(f"{name}: expected one number or {dims}, received {value!r}")
    for entry in values:
        check_counts(minimum, **{name: entry})
    return values
