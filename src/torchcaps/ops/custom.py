"""What every kernel needs to be a torch operator: registration, and the calls it must decline."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

_Outputs = TypeVar("_Outputs", bound=Callable[..., Any])

# `torch.library.custom_op` would import Dynamo at its first call, which takes over a second.
_library = torch.library.Library("torchcaps", "FRAGMENT")


def operator(name: str, outputs: _Outputs) -> Callable[[Callable[..., None]], _Outputs]:
    """Registers a CPU operator that `torch.compile` can trace.

    `outputs(*arguments)` allocates the results, for real and for fake tensors alike, and its
    annotations give the schema. The decorated function, called as `fill(results, *arguments)`,
    writes them. Where gradients are enabled, call the operator inside an `autograd.Function`.
    """

    def register(fill: Callable[..., None]) -> _Outputs:
        def run(*arguments: Any) -> Any:
            results = outputs(*arguments)
            fill(results, *arguments)
            return results

        _library.define(name + torch.library.infer_schema(outputs, mutates_args=()))
        _library.impl(name, run, "CPU")
        torch.library.register_fake(f"torchcaps::{name}", outputs, lib=_library)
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
