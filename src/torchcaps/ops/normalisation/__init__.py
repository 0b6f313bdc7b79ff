"""Batch norm and an optional ReLU. The reference is torch's own module."""

from typing import TypeGuard

import torch
from torch import Tensor, nn

from torchcaps.ops.backends import Backend, cpu_accepts
from torchcaps.ops.normalisation import cpu

_BATCH_NORMS = {3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def batch_norm(x: Tensor, norm: nn.Module, *, relu: bool, backend: Backend = "auto") -> Tensor:
    """`norm(x)` or its ReLU for x [B, C, *size], with the same effect on the running statistics."""
    count = x.numel() // x.shape[1]
    if not _is_plain(norm, x) or count < 2 or norm.momentum is None:
        return _by_torch(x, norm, relu)
    mean, variance, seen = norm.running_mean, norm.running_var, norm.num_batches_tracked
    if mean is None or variance is None or seen is None or not norm.affine:
        return _by_torch(x, norm, relu)
    if not cpu_accepts(backend, x, norm.weight, norm.bias):
        return _by_torch(x, norm, relu)
    given = None if norm.training else torch.stack([mean, variance]).float()
    y, used = cpu.normalise(
        x.movedim(1, -1), norm.weight.float(), norm.bias.float(), given, norm.eps, relu
    )
    if norm.training:
        mean.lerp_(used[0].to(mean.dtype), norm.momentum)
        variance.lerp_((used[1] * (count / (count - 1))).to(variance.dtype), norm.momentum)
        seen.add_(1)
    return y.movedim(-1, 1)


def _by_torch(x: Tensor, norm: nn.Module, relu: bool) -> Tensor:
    # After a ReLU and with channels last, torch on the CPU gets only two digits of a gradient.
    return norm(x).relu() if relu else norm(x.contiguous() if x.is_cpu else x)


def _is_plain(norm: nn.Module, x: Tensor) -> TypeGuard[nn.modules.batchnorm._BatchNorm]:
    """Whether calling `norm` would run torch's batch norm and nothing else.

    Pruning is a hook, and a parametrisation or SyncBatchNorm is another type.
    """
    if type(norm) is not _BATCH_NORMS.get(x.dim()) or "forward" in norm.__dict__:
        return False
    return not any(
        getattr(norm, hooks) or getattr(nn.modules.module, f"_global{hooks}", None)
        for hooks in _HOOKS
    )
