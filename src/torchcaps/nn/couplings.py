"""Couplings that describe themselves, recorded from the layers of any network."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torchcaps.nn.activation import CapsuleActivation
from torchcaps.nn.primary import PrimaryCapsules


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


class Recordable(nn.Module):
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

    A dense layer's couplings lie on a grid if it is given a map, or the latest capsule layer's map
    as `.flatten(1, -2)`. A routing that returns no couplings leaves no record.

    Examples:
        >>> import torch
        >>> from torchcaps.nn import CapsuleHead
        >>> head = CapsuleHead(64, 10, routing="dynamic")
        >>> with record_couplings(head) as records:
        ...     capsules = head(torch.rand(2, 64, 7, 7))
        >>> records[0].kind, records[0].grid, records[0].sums_over
        ('dynamic', (7, 7), 'outputs')
    """
    recorder = _Recorder()
    with ExitStack() as stack:
        for name, layer in module.named_modules():
            if isinstance(layer, Recordable):
                stack.enter_context(layer._recording(partial(recorder.add, layer._record, name)))
            if isinstance(layer, Recordable | PrimaryCapsules | CapsuleActivation):
                stack.enter_context(layer.register_forward_hook(recorder.follow))
        yield recorder.records


class _Recorder:
    def __init__(self) -> None:
        self.records: list[Couplings] = []
        self._placed = 0
        self._map: Tensor | None = None

    def add(self, outer: Callable[..., None] | None, layer: str, **fields: Any) -> None:
        self.records.append(Couplings(layer=layer, **fields))
        if outer is not None:
            outer(**fields)

    def follow(self, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        """After each capsule layer, puts the couplings of a flattened map back on its grid."""
        is_new, self._placed = len(self.records) > self._placed, len(self.records)
        if is_new and inputs and (shape := self._flattened_from(inputs[0], self.records[-1])):
            flat = self.records[-1]
            evidence = None if flat.evidence is None else flat.evidence.unflatten(1, shape)
            self.records[-1] = replace(
                flat, values=flat.values.unflatten(2, shape), evidence=evidence
            )
        capsules = output[0] if isinstance(output, tuple) else output
        if capsules.dim() > 3:
            self._map = capsules

    def _flattened_from(self, u: Tensor, record: Couplings) -> tuple[int, ...] | None:
        if self._map is None or u.is_meta or record.values.shape[1:-1] != u.shape[:-1]:
            return None
        flat = self._map.flatten(1, -2)
        same = (flat.device, flat.dtype) == (u.device, u.dtype) and torch.equal(flat, u)
        return self._map.shape[1:-1] if same else None
