"""Sums over the votes of u [B, I, K] and weight [T, J, K, D]: the choice of back end."""

from torch import Tensor

from torchcaps.ops.backends import Backend, check_backend, cpu_accepts
from torchcaps.ops.vote_sums import cpu, reference

# From this many positions for each matrix, the reference's factorised form is the cheaper.
_MANY_POSITIONS = 4


def vote_sums(u: Tensor, weight: Tensor, backend: Backend) -> reference.VoteSums | cpu.Sums:
    check_backend(backend)
    if cpu_accepts(backend, u, weight) and u.shape[1] < _MANY_POSITIONS * weight.shape[0]:
        return cpu.Sums(u, weight)
    return reference.VoteSums(u, weight)


def deviation_sums(
    u: Tensor, weight: Tensor, centre: Tensor, backend: Backend
) -> reference.DeviationSums | cpu.Sums:
    if cpu_accepts(backend, u, weight, centre):
        return cpu.Sums(u, weight, centre)
    return reference.DeviationSums(u, weight, centre)
