from functools import partial

import pytest
import torch
from support.kernels import TOLERANCE, assert_parity, with_gradients

from torchcaps import ops


def route(backend, votes, weight):
    with torch.autocast("cpu", enabled=votes.dtype == torch.bfloat16):
        return ops.attention_routing(votes, weight, return_couplings=True, backend=backend)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("input_major", [False, True])
@pytest.mark.parametrize(
    "shape", [(1, 2, 1), (37, 3, 5, 7), (2, 9, 8, 8, 32), (3, 2, 19, 18)], ids=str
)
def test_matches_the_reference(each_build, shape, input_major, dtype):
    N, M, D = shape[-3:]
    votes = torch.randn(shape).to(dtype)
    if input_major:
        votes = votes.transpose(-3, -2).contiguous().transpose(-3, -2)
    inputs = votes, torch.randn(N, M, M, D) / (M * D) ** 0.5
    assert_parity(partial(route, "cpu"), partial(route, "reference"), inputs, TOLERANCE[dtype])


def test_large_logits_do_not_overflow(each_build):
    s, couplings = route("cpu", torch.randn(5, 2, 3, 4) * 1e3, torch.randn(2, 3, 3, 4))
    assert s.isfinite().all()
    torch.testing.assert_close(couplings.amax(-1), torch.ones(5, 2))


def test_an_empty_batch_has_zero_gradients(each_build):
    inputs = torch.randn(0, 2, 3, 4), torch.randn(2, 3, 3, 4)
    s, couplings, _, grad_weight = with_gradients(partial(route, "cpu"), inputs)
    assert (s.shape, couplings.shape) == ((0, 2, 4), (0, 2, 3))
    assert torch.equal(grad_weight, torch.zeros(2, 3, 3, 4))
