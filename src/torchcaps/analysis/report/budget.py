"""How many images the costly sections take. Arithmetic decides, not a clock, so reports repeat."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torchcaps.analysis import equivariance, robustness
from torchcaps.analysis.inference import evaluating, for_model
from torchcaps.models import Classifier

USUAL_SAMPLES = 240
_MULTIPLY_ADDS = 3.3e12  # Just enough for the usual samples with CapsNet on MNIST.
_MAX_HELD_VALUES = 2**27  # Of the images that a section holds at once.
_FEWEST_FOR_ALL_AMOUNTS = 60
_FEWEST_DISTORTED, _FEWEST_MOVED = 10, 2


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The images for robustness and for equivariance, and the distortions to try."""

    distorted: int
    moved: int
    amounts: Mapping[str, Sequence[float]]
    is_reduced: bool = False


def plan(models: Sequence[Classifier], samples: int | None) -> Budget:
    """The samples that were asked for; or else the usual ones, or fewer for a costly network."""
    amounts, is_reduced = robustness.default_amounts(models[0]), False
    each_moved = 2 * equivariance.PASSES  # The untrained control doubles them.
    if samples is None:
        passes = _MULTIPLY_ADDS / max(1, *map(multiply_adds, models))
        held = max(1, _MAX_HELD_VALUES // _largest_input(models))
        affordable = int(passes / (robustness.passes(amounts) + each_moved / 2))
        if affordable < _FEWEST_FOR_ALL_AMOUNTS:
            amounts = robustness.coarse_amounts(models[0])
            # Less than all, since scoring every image takes such a network long too.
            distorted = max(_FEWEST_DISTORTED, int(0.45 * passes / robustness.passes(amounts)))
            moved = max(_FEWEST_MOVED, int(0.3 * passes / each_moved))
            return Budget(
                distorted=min(distorted, held),
                moved=min(moved, held),
                amounts=amounts,
                is_reduced=True,
            )
        samples = min(USUAL_SAMPLES, affordable, held)
        is_reduced = samples < USUAL_SAMPLES
    return Budget(
        distorted=samples, moved=(samples + 1) // 2, amounts=amounts, is_reduced=is_reduced
    )


def _largest_input(models: Iterable[Classifier]) -> int:
    return max(math.prod(model.config.input_shape) for model in models)


def multiply_adds(model: Classifier) -> int:
    """Roughly those of one image: each layer's weight, once for each position of its output.

    torch's own counter does not see inside custom kernels.
    """
    counts = []

    def count(layer: nn.Module, _inputs: object, output: object) -> None:
        weight = getattr(layer, "weight", None)
        if isinstance(weight, Tensor) and weight.dim() > 1 and isinstance(output, Tensor):
            counts.append(weight.numel() * max(1, output.numel() // len(weight)))

    with ExitStack() as stack, evaluating(model):
        for layer in model.modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # Which takes no hooks.
                stack.enter_context(layer.register_forward_hook(count))
        model(for_model(model, torch.zeros(1, *model.config.input_shape)))
    return sum(counts)
