"""Batch norm followed by ReLU. The reference is torch's own module."""

import torch
from torch import Tensor, nn

from torchcaps.ops.backends import Backend, cpu_accepts
from torchcaps.ops.normalisation import cpu


def batch_norm_relu(x: Tensor, norm: nn.Module, *, backend: Backend = "auto") -> Tensor:
    """`norm(x).relu()` for x [B, C, H, W], with the same effect on the running statistics."""
    count = x.numel() // x.shape[1]
    # Anything that a user has put in its place, such as SyncBatchNorm, must run itself.
    if type(norm) is not nn.BatchNorm2d or count < 2 or norm.momentum is None:
        return norm(x).relu()
    mean, variance, seen = norm.running_mean, norm.running_var, norm.num_batches_tracked
    if mean is None or variance is None or seen is None or not norm.affine:
        return norm(x).relu()
    if not cpu_accepts(backend, x, norm.weight, norm.bias):
        return norm(x).relu()
    given = None if norm.training else torch.stack([mean, variance]).float()
    y, used = cpu.normalise(
        x.movedim(1, -1), norm.weight.float(), norm.bias.float(), given, norm.eps
    )
    if norm.training:
        mean.lerp_(used[0].to(mean.dtype), norm.momentum)
        variance.lerp_((used[1] * (count / (count - 1))).to(variance.dtype), norm.momentum)
        seen.add_(1)
    return y.movedim(-1, 1)
