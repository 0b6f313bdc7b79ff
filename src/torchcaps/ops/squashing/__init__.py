"""Squash: the choice of back end for a layer's many short capsules."""

from torch import Tensor

from torchcaps.ops.backends import Backend, cpu_accepts
from torchcaps.ops.precision import result_dtype
from torchcaps.ops.squashing import cpu, reference


def squash_capsules(s: Tensor, *, backend: Backend = "auto") -> Tensor:
    """Squashes along the last axis. Under autocast the result is float32, which routing reads."""
    dtype = result_dtype(s)
    return cpu.squash(s).to(dtype) if cpu_accepts(backend, s) else reference.squash(s.to(dtype))
