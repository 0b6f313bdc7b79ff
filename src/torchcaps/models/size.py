"""Refusing a network of absurd size before it takes any memory."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from torchcaps.models.config import Config

MAX_VALUES = 1_000_000_000  # Of all weights together, and of one layer's output for one image.
_MAX_TENSORS = 5000


class _TooLargeError(Exception):
    pass


def check_size(build: Callable[[Any], nn.Module], config: Config) -> None:
    """Raises a ValueError that names the options, if they make the network far too large."""
    usual = vars(type(config)())
    raised = {
        name: value
        for name, value in vars(config).items()
        if name != "input_shape" and _largest(value) > 4 * max(_largest(usual[name]), 16)
    }
    if not raised:  # A rehearsal takes a second, as torch first loads its rules for shapes.
        return
    try:
        _rehearse(build, config)
    except _TooLargeError as error:
        given = ", ".join(f"{name}={value}" for name, value in raised.items())
        raise ValueError(f"with {given} it would have {error}") from None


def _largest(value: object) -> int:
    if isinstance(value, tuple | list):
        return max(map(_largest, value), default=0)
    return value if isinstance(value, int) else 0


def _rehearse(build: Callable[[Any], nn.Module], config: Config) -> None:
    """Builds and runs the network on the meta device, which holds shapes but no values."""
    sizes: list[int] = []

    def count(_layer: nn.Module, _name: str, weight: Tensor | None) -> None:
        if weight is not None and not nn.parameter.is_lazy(weight):
            sizes.append(weight.numel())
        if sum(sizes) > MAX_VALUES:
            raise _TooLargeError(f"more than {MAX_VALUES:,} weights")
        if len(sizes) > _MAX_TENSORS:
            raise _TooLargeError(f"more than {_MAX_TENSORS:,} layers")

    def measure(_layer: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.numel() > MAX_VALUES:
            raise _TooLargeError(f"a layer of more than {MAX_VALUES:,} values for one image")

    with ExitStack() as stack, torch.device("meta"), torch.no_grad():
        stack.enter_context(hooks.register_module_parameter_registration_hook(count))
        stack.enter_context(hooks.register_module_forward_hook(measure))
        try:
            build(config).eval()(torch.empty(1, *config.input_shape))
        except _TooLargeError:
            raise
        except Exception as error:  # Any other fault shows when the real network is built.
            if "overflow" in f"{error!r} {error.__cause__!r}".lower():
                raise _TooLargeError("more values than a tensor can hold") from error
