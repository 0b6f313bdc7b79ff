from functools import partial

import pytest
import torch
from support.kernels import assert_parity, with_gradients

from torchcaps import ops
from torchcaps.ops.vote_sums import cpu, reference

# B, positions, T, J, K, D
SHAPES = [(1, 1, 1, 1, 1, 1), (37, 1, 90, 10, 8, 16), (5, 3, 19, 7, 13, 21), (17, 9, 2, 3, 4, 4)]


def tensors(B, P, T, J, K, D):
    """c, v, u, weight and centre."""
    sizes = (B, P * T, J), (B, J, D), (B, P * T, K), (T, J, K, D), (B, J, D)
    return [torch.randn(size) for size in sizes]


def both_sums(kind, c, v, *votes):
    sums = kind(*votes)
    return sums.weighted(c), sums.agreement(v)


@pytest.mark.parametrize("kind, count", [(reference.VoteSums, 4), (reference.DeviationSums, 5)])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_kernel_matches_the_reference_on_awkward_shapes(each_build, shape, kind, count):
    assert_parity(partial(both_sums, cpu.Sums), partial(both_sums, kind), tensors(*shape)[:count])


def test_an_empty_batch_and_a_nan_in_another_sample(each_build):
    grads = with_gradients(partial(both_sums, cpu.Sums), tensors(0, 2, 3, 2, 4, 4))
    assert grads[5].shape == (3, 2, 4, 4) and grads[5].count_nonzero() == 0
    c, v, u, weight, centre = tensors(3, 2, 3, 2, 4, 4)
    u[1, 2, 0] = torch.nan
    for result in both_sums(cpu.Sums, c, v, u, weight, centre):
        assert result.isnan().flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("backend, stored", [("auto", False), ("reference", True)])
def test_em_routing_stores_votes_only_on_the_reference(backend, stored):
    _, _, u, weight, _ = tensors(2, 1, 50, 3, 4, 16)
    others = {"activation": torch.rand(2, 50), "beta_u": torch.rand(3), "beta_a": torch.rand(3)}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), lambda _: None):
        ops.em_routing(u.requires_grad_(), weight, **others, backend=backend)
    assert ((2, 50, 3, 16) in saved) == stored
