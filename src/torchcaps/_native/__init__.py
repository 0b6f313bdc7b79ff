"""The compiled CPU kernels: finding, choosing and calling them."""

from torchcaps._native.calls import Buffer, call, new
from torchcaps._native.library import kernels, use_instruction_set

__all__ = ["Buffer", "call", "kernels", "new", "use_instruction_set"]
