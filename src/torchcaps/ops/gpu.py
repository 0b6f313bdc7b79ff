"""When the Triton kernels may run. Triton itself is imported only by a call that needs it."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any, TypedDict, TypeVar

import torch
from torch import Tensor

from torchcaps.errors import TorchcapsWarning

# Runs an op on a device, and yields each result's name, the kernel's value and the reference's.
Comparison = Callable[[torch.device], Iterable[tuple[str, Tensor, Tensor]]]
_Outputs = TypeVar("_Outputs", bound=Callable[..., Any])

_OLDEST_CAPABILITY = (8, 0)
_TOLERANCE = 1e-5

_library = torch.library.Library("torchcaps", "FRAGMENT")
_resolve = cache(resolve_name)
_verdicts: dict[tuple[Comparison, torch.device], str | None] = {}


class Description(TypedDict):
    available: bool
    reason: str | None


def describe() -> Description:
    """Whether the Triton back end can run on this machine's GPU, and if not, why."""
    reason = _missing_triton() or _missing_gpu() or _unfit_gpu(torch.device("cuda"))
    return {"available": reason is None, "reason": reason}


def unsupported_reason(tensor: Tensor, requested: str, comparison: Comparison) -> str | None:
    """Why a Triton kernel cannot take this tensor, or None.

    For "auto" that includes the verdict of `comparison`, which runs once on each device.
    """
    if requested != "triton" and not (requested == "auto" and _is_gpu(tensor.device)):
        return "it was not asked for"
    if tensor.dtype != torch.float32:
        return f"its kernels compute in float32, not {tensor.dtype}"
    return _unsupported_device_reason(tensor.device, comparison if requested == "auto" else None)


def _unsupported_device_reason(device: torch.device, comparison: Comparison | None) -> str | None:
    if reason := _missing_triton() or _broken_triton():
        return reason
    if _interpreting():
        if comparison is not None:
            return "Triton's interpreter runs only when the back end is named"
        if device.type in ("cpu", "cuda"):
            return None
    if not _is_gpu(device):
        return (
            f"the tensors are on {device}; it needs an NVIDIA GPU, or TRITON_INTERPRET=1 "
            "to run slowly on the CPU"
        )
    return _unfit_gpu(device) or (None if comparison is None else _verdict(comparison, device))


# What torch.compiler.assume_constant_result does, without importing the compiler: torch.compile
# calls the function while tracing and keeps its answer.
_unsupported_device_reason._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _missing_triton() -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed: pip install triton (Linux only)"
    return None


def _broken_triton() -> str | None:
    try:
        import triton
    except (ImportError, OSError) as error:
        return f"Triton cannot be imported: {error}"
    if _interpreting() != triton.knobs.runtime.interpret:
        return "TRITON_INTERPRET changed after Triton was imported; set it before Python starts"
    return None


def _interpreting() -> bool:
    import triton

    # Triton builds its own functions for the compiler or the interpreter when it is imported.
    return not isinstance(triton.language.cdiv, triton.JITFunction)


def _missing_gpu() -> str | None:
    if torch.version.cuda is None:
        return "this build of torch has no CUDA support"
    return None if torch.cuda.is_available() else "torch finds no NVIDIA GPU"


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _unfit_gpu(device: torch.device) -> str | None:
    if torch.version.hip is not None:
        return "the kernels are built for NVIDIA GPUs only"
    capability = torch.cuda.get_device_capability(device)
    if capability < _OLDEST_CAPABILITY:
        return "it needs compute capability {}.{} or newer, and this GPU has {}.{}".format(
            *_OLDEST_CAPABILITY, *capability
        )
    return None


def _verdict(comparison: Comparison, device: torch.device) -> str | None:
    if (comparison, device) not in _verdicts:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return "it cannot check itself while a CUDA graph is captured"
        # A new thread is free of the caller's no_grad, autocast, saved-tensor hooks and tracing.
        with ThreadPoolExecutor(1) as thread:
            fault = _verdicts[comparison, device] = thread.submit(
                _fault, comparison, device
            ).result()
        if fault is not None:
            warnings.warn(
                f"a Triton kernel failed its check on {device}, so the slower reference is used: "
                f"{fault}",
                TorchcapsWarning,
                stacklevel=2,
            )
    return _verdicts[comparison, device]


def _fault(comparison: Comparison, device: torch.device) -> str | None:
    try:
        for name, result, expected in comparison(device):
            error = ((result.cpu() - expected).norm() / expected.norm()).item()
            if not error <= _TOLERANCE:
                return f"{name} has a relative error of {error:.1e}"
    except Exception as error:  # Triton's compiler and its driver raise many kinds.
        return f"{type(error).__name__}: {error}"
    return None


def compare(
    name: str,
    device: torch.device,
    shapes: Mapping[str, tuple[int, ...]],
    kernel: Callable[..., tuple[Tensor, Tensor]],
    reference: Callable[..., tuple[Tensor, Tensor]],
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The results of a routing kernel on `device`, beside its reference's in float64 on the CPU."""
    generator = torch.Generator().manual_seed(0)  # The caller's random state is left alone.

    def draw(shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") / 3

    inputs = [draw(shape) for shape in shapes.values()]
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    inputs = [tensor.to(device).requires_grad_() for tensor in inputs]
    results, expected = kernel(*inputs), reference(*exact)
    grads = [draw(result.shape) for result in results]
    return zip(
        (f"{name}'s {part}" for part in ("output", "couplings", *map("grad_{}".format, shapes))),
        (*results, *torch.autograd.grad(results, inputs, [grad.to(device) for grad in grads])),
        (*expected, *torch.autograd.grad(expected, exact, [grad.double() for grad in grads])),
        strict=True,
    )


def operator(name: str, launcher: str) -> Callable[[_Outputs], _Outputs]:
    """Registers "module:function" as a torch operator; the module is imported at the first call.

    The decorated function gives the schema and, for tracing, empty results of the right shapes.
    """

    def register(outputs: _Outputs) -> _Outputs:
        def run(*arguments: Any) -> Any:
            return _resolve(launcher)(*arguments)

        _library.define(name + torch.library.infer_schema(outputs, mutates_args=()))
        for device in ("CUDA", "CPU"):
            _library.impl(name, run, device)
        torch.library.register_fake(f"torchcaps::{name}", outputs, lib=_library)
        return getattr(torch.ops.torchcaps, name).default

    return register
