"""When the Triton kernels may run. Triton itself is imported only by a call that needs it."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from operator import index
from pkgutil import resolve_name
from typing import Any, TypedDict, TypeVar

import torch

from torchcaps.messages import notice, warn
from torchcaps.ops import gpu_trial
from torchcaps.ops.gpu_trial import Trial

_Sizes = tuple[int, ...]
# Takes the sizes that vary between a layer's calls, its weight's shape and its options.
_MakeTrial = Callable[[_Sizes, _Sizes, tuple[Any, ...]], Trial]
_Outputs = TypeVar("_Outputs", bound=Callable[..., Any])

_OLDEST_CAPABILITY = (8, 0)
_USUAL_BATCH = 128

_library = torch.library.Library("torchcaps", "FRAGMENT")
_resolve = cache(resolve_name)
_passed: set[tuple[Any, ...]] = set()
_faults: dict[torch.device, str] = {}


class Description(TypedDict):
    available: bool
    reason: str | None


def describe() -> Description:
    """Whether the Triton back end can run on this machine's GPU, and if not, why."""
    reason = _missing_triton() or _missing_gpu() or _unfit_gpu(torch.device("cuda"))
    return {"available": reason is None, "reason": reason}


def unsupported_reason(
    requested: str,
    tensors: Sequence[Any],
    make_trial: _MakeTrial,
    amounts: _Sizes,
    options: tuple[Any, ...],
) -> str | None:
    """Why a Triton kernel cannot take these tensors (the input, the weight, any others), or None.

    For "auto" that includes the verdict of a trial. It runs once for each weight's shape and
    options, which decide the binaries, at the `amounts` (such as the batch) of the first call.
    """
    x, weight = tensors[:2]
    if requested != "triton" and not (requested == "auto" and _is_gpu(x.device)):
        return "it was not asked for"
    if x.dtype != torch.float32:
        return f"its kernels compute in float32, not {x.dtype}"
    reason = _unsupported_device_reason(x.device, requested == "auto")
    if reason is not None or requested == "triton":
        return reason
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import has_static_value

        # Reading a symbolic size would tie the graph to it.
        usual = (_USUAL_BATCH, 1)
        amounts = tuple(
            index(n) if has_static_value(n) else usual[i] for i, n in enumerate(amounts)
        )
        options = tuple(each if isinstance(each, bool) else index(each) for each in options)
    training = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    shape = tuple(index(size) for size in weight.shape)
    return _verdict(x.device, make_trial, amounts, shape, options, training)


def _unsupported_device_reason(device: torch.device, automatic: bool) -> str | None:
    if reason := _missing_triton() or _broken_triton():
        return reason
    if _interpreting():
        if automatic:
            return "Triton's interpreter runs only when the back end is named"
        if device.type in ("cpu", "cuda"):
            return None
    if not _is_gpu(device):
        return (
            f"the tensors are on {device}; it needs an NVIDIA GPU, or TRITON_INTERPRET=1 "
            "to run slowly on the CPU"
        )
    return _unfit_gpu(device)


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


def _verdict(
    device: torch.device,
    make_trial: _MakeTrial,
    amounts: _Sizes,
    shape: _Sizes,
    options: tuple[Any, ...],
    training: bool,
) -> str | None:
    if (key := (device, make_trial, shape, options, training)) in _passed:
        return None
    if device in _faults:
        return _faults[device]
    if 0 in amounts:
        return "it cannot check itself on an empty input"
    if _capturing(device):
        return "it cannot check itself while a CUDA graph is captured"
    trial = make_trial(amounts, shape, options)
    # A new thread is free of the caller's no_grad, autocast, saved-tensor hooks and tracing.
    with ThreadPoolExecutor(1) as thread:
        fault = thread.submit(gpu_trial.run, trial, device, training).result()
    if fault is not None:
        _faults[device] = fault
        warn(f"a Triton kernel failed its check on {device}, so the reference is used: {fault}")
    else:
        _passed.add(key)
    return fault


# What torch.compiler.assume_constant_result does, without importing the compiler: torch.compile
# calls the function while tracing and keeps its answer.
_unsupported_device_reason._dynamo_marked_constant = True  # type: ignore[attr-defined]
_verdict._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@cache
def _say_once_that_it_compiles() -> None:
    if not _interpreting():
        notice("Compiling the GPU kernels. Triton keeps them, so later runs start sooner.")


def operator(name: str, launcher: str) -> Callable[[_Outputs], _Outputs]:
    """Registers "module:function" as a torch operator; the module is imported at the first call.

    The decorated function gives the schema and, for tracing, empty results of the right shapes.
    """

    def register(outputs: _Outputs) -> _Outputs:
        def run(*arguments: Any) -> Any:
            _say_once_that_it_compiles()
            return _resolve(launcher)(*arguments)

        _library.define(name + torch.library.infer_schema(outputs, mutates_args=()))
        for device in ("CUDA", "CPU"):
            _library.impl(name, run, device)
        torch.library.register_fake(f"torchcaps::{name}", outputs, lib=_library)
        return getattr(torch.ops.torchcaps, name).default

    return register
