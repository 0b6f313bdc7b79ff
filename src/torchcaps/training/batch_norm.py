"""Batch norm's statistics: measured for the weights that are validated, or left alone."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import ExitStack

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from torchcaps.models.base import evaluating


def norm_layers(model: nn.Module) -> dict[str, _NormBase]:
    """The layers with running statistics: every batch norm of torch, and some instance norms."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, _NormBase) and layer.track_running_stats
    }


def freeze_statistics(model: nn.Module) -> None:
    """Has training normalise as evaluation does, by statistics that no longer change."""
    for layer in norm_layers(model).values():
        layer.eval()


def frozen_parts(model: nn.Module, learning: Set[Tensor]) -> Iterator[nn.Module]:
    """The largest parts that have weights, of which none is among those that learn."""
    for part in model.children():
        weights = set(part.parameters())
        if weights & learning:
            yield from frozen_parts(part, learning)
        elif weights:
            yield part


def measure(
    model: nn.Module,
    layers: Sequence[_NormBase],
    forward: Callable[[Tensor], object],
    batches: Iterable[Tensor],
) -> None:
    """Sets the layers' statistics to their mean over the batches.

    Unlike torch's `update_bn`, this spares the other layers, and has dropout off as evaluation has.
    """
    with evaluating(model), ExitStack() as restore:
        for layer in layers:
            restore.callback(setattr, layer, "momentum", layer.momentum)
            layer.training = True
        for count, batch in enumerate(batches, 1):
            for layer in layers:
                layer.momentum = 1 / count
            forward(batch)
