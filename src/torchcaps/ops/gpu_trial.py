"""A GPU kernel's trial at one layer's sizes: does it run, and is it right?"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

_Routing = Callable[..., tuple[Tensor, ...]]

_TOLERANCE, _TENSOR_CORE_TOLERANCE = 1e-5, 2e-2
_SAMPLES = 35  # They fill one tile and start another.
_VOTES = 2**23  # Fewer samples are compared if the reference would hold more votes.


class Input(NamedTuple):
    name: str
    shape: tuple[int, ...]
    spread: float


class Trial(NamedTuple):
    """Both functions take the inputs, of which the first is a batch, and return the same things."""

    name: str
    inputs: Sequence[Input]
    kernel: _Routing
    reference: _Routing
    votes_per_sample: int
    tensor_cores: bool


def run(trial: Trial, device: torch.device, training: bool) -> str | None:
    """The kernel's fault, if any. Its speed has no say, as that would differ from run to run."""
    try:
        # Under activation checkpointing, the thread that runs backward passes may be our caller.
        with torch.autograd.set_multithreading_enabled(False):
            if fault := _wrong_result(trial, device, training):
                return fault
            _launch_whole_batch(trial, device, training)
            return None
    except Exception as error:  # Triton's compiler and its driver raise many kinds.
        return f"{type(error).__name__}: {error}"


def _draw(trial: Trial, device: torch.device, samples: int) -> list[Tensor]:
    generator = torch.Generator(device).manual_seed(0)  # The caller's random state is left alone.
    first, *others = trial.inputs
    first = first._replace(shape=(min(samples, first.shape[0]), *first.shape[1:]))
    return [
        torch.empty(shape, dtype=torch.float32, device=device).normal_(0, std, generator=generator)
        for _, shape, std in (first, *others)
    ]


def _results(
    routing: _Routing, inputs: Sequence[Tensor], training: bool, weigh: Callable[[Tensor], Tensor]
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """The outputs and, in training, the gradients of their sum after `weigh`."""
    inputs = [tensor.detach().requires_grad_(training) for tensor in inputs]
    outputs = routing(*inputs)
    sums = [weigh(out).sum() for out in outputs if out.requires_grad]
    return outputs, torch.autograd.grad(sums, inputs) if training else ()


def _weigh_at_random(out: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(1)
    factors = torch.randn(out.shape, generator=generator, dtype=torch.float32, device="cpu")
    return out * factors.to(out)


def _wrong_result(trial: Trial, device: torch.device, training: bool) -> str | None:
    """Compares a few samples with the reference in float64. Any batch uses the same binaries."""
    inputs = _draw(trial, device, min(max(_VOTES // trial.votes_per_sample, 1), _SAMPLES))
    outputs, grads = _results(trial.kernel, inputs, training, _weigh_at_random)
    exact = [tensor.cpu().double() for tensor in inputs]
    right_outputs, right_grads = _results(trial.reference, exact, training, _weigh_at_random)
    tolerance = _TENSOR_CORE_TOLERANCE if trial.tensor_cores else _TOLERANCE
    for name, result, expected in (
        *zip(("output", "couplings"), outputs, right_outputs, strict=False),
        *zip((f"grad_{each.name}" for each in trial.inputs), grads, right_grads, strict=False),
    ):
        # With one channel to choose from, the right gradient of the weight is 0.
        size = expected.detach().norm().item() or 1
        error = (result.cpu() - expected).detach().norm().item() / size
        if not error <= tolerance:
            return f"{trial.name}'s {name} has a relative error of {error:.1e}"
    return None


def _launch_whole_batch(trial: Trial, device: torch.device, training: bool) -> None:
    with suppress(torch.OutOfMemoryError):  # The reference stores the votes, and would need more.
        batch = _draw(trial, device, trial.inputs[0].shape[0])
        _results(trial.kernel, batch, training, lambda out: out)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
