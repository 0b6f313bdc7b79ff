"""What every kernel needs to be a torch operator: registration, and the calls it must decline."""

import inspect
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar, get_args

import torch
from torch import Tensor
from torch.autograd import forward_ad

_P = ParamSpec("_P")
_Results = TypeVar("_Results")

# `torch.library.custom_op` would import Dynamo at its first call, which takes over a second.
_library = torch.library.Library("torchcaps", "FRAGMENT")


def operator(name: str) -> Callable[[Callable[_P, Iterator[_Results]]], Callable[_P, _Results]]:
    """Registers a CPU operator that `torch.compile` can trace.

    The decorated function allocates its results, yields them, and then writes them; for fake
    tensors it is left at the `yield`. Its annotations give the schema. Where gradients are
    enabled, call the operator inside an `autograd.Function`.
    """

    def register(steps: Callable[_P, Iterator[_Results]]) -> Callable[_P, _Results]:
        def allocate(*arguments: _P.args, **keywords: _P.kwargs) -> _Results:
            return next(steps(*arguments, **keywords))

        def run(*arguments: _P.args, **keywords: _P.kwargs) -> _Results:
            (results,) = steps(*arguments, **keywords)
            return results

        declared = inspect.signature(steps)
        (results,) = get_args(declared.return_annotation)
        vars(allocate)["__signature__"] = declared.replace(return_annotation=results)
        _library.define(name + torch.library.infer_schema(allocate, mutates_args=()))
        _library.impl(name, run, "CPU")
        torch.library.register_fake(f"torchcaps::{name}", allocate, lib=_library)
        return getattr(torch.ops.torchcaps, name).default

    return register


def unsupported_reason(*tensors: Tensor | None) -> str | None:
    """Why no kernel with a hand-written backward pass can take these tensors, if so."""
    if torch.compiler.is_exporting():
        return "an exported program must hold only torch's own operators"
    if torch.compiler.is_compiling():
        return None
    if torch.jit.is_tracing():
        return "a traced program must hold only torch's own operators"
    if torch._C._are_functorch_transforms_active():
        return "torch.func transforms need the reference"
    if forward_ad._current_level >= 0 and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
    ):
        return "forward-mode derivatives need the reference"
    return None


def refuse_second_derivatives() -> None:
    """Call first in a backward pass, which otherwise would pass for a constant."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError(
            "the torchcaps kernels have no second derivatives: for create_graph=True, pass "
            "backend='reference' or call torchcaps.nn.set_backend(model, 'reference')"
        )
