"""Dropout: the choice of back end."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchcaps.ops.backends import Backend, cpu_accepts
from torchcaps.ops.dropout import cpu, reference


def dropout(x: Tensor, p: float, *, backend: Backend = "auto") -> Tensor:
    """Zeroes elements with chance p, drawing from torch's default generator.

    On a CPU one seed gives the same mask on every back end, so their training runs can be compared.
    """
    if p == 0:
        return x
    if x.device.type != "cpu":
        return F.dropout(x, p)
    key = torch.randint(2**31, (2,), device=x.device)
    return (cpu if cpu_accepts(backend, x) else reference).drop(x, key, p)
