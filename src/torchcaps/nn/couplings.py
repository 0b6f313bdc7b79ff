"""Couplings that describe themselves, recorded from the layers of any network."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn


@dataclass(frozen=True, kw_only=True, eq=False)
class Couplings:
    """What one call of one routed layer sent where.

    Attributes:
        layer: The layer's name in `named_modules()`.
        kind: The routing's name, or "attention" for AR CapsNet's layers.
        values: [iterations, B, *grid, inputs, outputs]; 0 for padding.
        sums_over: "outputs" if each input shares itself out, "inputs" if each output chooses.
        grid_of: "inputs" if all positions send to the same outputs, as in a class layer;
            "outputs" if each position has its own, as in a convolutional layer.
        leaky: Whether a "none of the above" takes a share, so that the sums stay below 1.
        evidence: [B, *grid, inputs, outputs], each input's share of each output's length: over
            `input_axes` it sums to that length. None unless outputs are squashed sums of votes.
    """

    layer: str
    kind: str
    values: Tensor
    sums_over: Literal["outputs", "inputs"]
    grid_of: Literal["inputs", "outputs"]
    leaky: bool = False
    evidence: Tensor | None = None

    @property
    def grid(self) -> tuple[int, ...]:
        """The positions along each axis; empty for a plain list of capsules."""
        return tuple(self.values.shape[2:-2])

    @property
    def input_axes(self) -> tuple[int, ...]:
        """The axes, counted from the end, that hold the inputs of one output capsule."""
        return tuple(range(-2 - len(self.grid), -1)) if self.grid_of == "inputs" else (-2,)

    @property
    def sum_axes(self) -> tuple[int, ...]:
        """The axes, counted from the end, over which `values` sum to 1."""
        return (-1,) if self.sums_over == "outputs" else self.input_axes


class Recordable:
    """A layer that passes the fields of its `Couplings` to `_record`, while that is set."""

    _record: Callable[..., None] | None = None

    @contextmanager
    def _recording(self, record: Callable[..., None] | None) -> Iterator[None]:
        outer, self._record = self._record, record
        try:
            yield
        finally:
            self._record = outer


@contextmanager
def record_couplings(module: nn.Module) -> Iterator[list[Couplings]]:
    """Collects the couplings of every routed layer inside `module`, in the order of the calls.

    A routing that returns no couplings leaves no record.

    Examples:
        >>> import torch
        >>> from torchcaps.nn import CapsuleHead
        >>> head = CapsuleHead(64, 10, routing="dynamic")
        >>> with record_couplings(head) as records:
        ...     capsules = head(torch.rand(2, 64, 7, 7))
        >>> records[0].kind, records[0].grid, records[0].sums_over
        ('dynamic', (7, 7), 'outputs')
    """
    records: list[Couplings] = []

    def keep(outer: Callable[..., None] | None, layer: str, **fields: Any) -> None:
        records.append(Couplings(layer=layer, **fields))
        if outer is not None:
            outer(**fields)

    with ExitStack() as stack:
        for name, layer in module.named_modules():
            if isinstance(layer, Recordable):
                stack.enter_context(layer._recording(partial(keep, layer._record, name)))
        yield records
