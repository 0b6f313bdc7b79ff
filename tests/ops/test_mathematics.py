"""What each op must compute, on the reference and on the kernels alike."""

from functools import partial

import pytest
import torch
from support.kernels import TOLERANCE, assert_parity, with_gradients
from torch.testing import assert_close

from torchcaps import ops
from torchcaps.ops.self_attention import exponential_squash
from torchcaps.ops.squashing import squash_capsules

both = pytest.mark.parametrize("backend", ["reference", "cpu"])


def test_squash_of_3_4_whatever_the_other_capsules_hold():
    s = torch.tensor([[3.0, 4.0], [100.0, -7.0]])
    assert ops.squash(s)[0].tolist() == pytest.approx([0.5769, 0.7692], abs=1e-4)
    assert torch.equal(ops.squash(s.T, dim=0), ops.squash(s).T)


@pytest.mark.parametrize("s", [torch.zeros(2, 4), torch.tensor([[600.0, 800.0]]).half()])
def test_squash_is_finite_at_zero_and_for_long_half_precision_capsules(s):
    v, grad = with_gradients(ops.squash, [s])
    assert v.dtype == s.dtype and grad.isfinite().all()
    assert_close(v, s / 1000)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("shape", [(1, 1), (3, 1500, 8), (67, 5), (19, 47)], ids=str)
def test_the_squash_kernel_matches_the_reference(each_build, shape, dtype):
    s = torch.randn(shape).to(dtype)
    s[1:2] = 0
    assert_parity(partial(squash_capsules, backend="cpu"), ops.squash, [s], TOLERANCE[dtype])


@both
@pytest.mark.parametrize(("leaky", "first"), [(False, 1 / 2), (True, 1 / 3)])
def test_each_input_shares_itself_among_the_outputs(backend, leaky, first):
    u, weight = torch.randn(4, 3, 5), torch.randn(3, 2, 5, 6)
    _, c = ops.dynamic_routing(u, weight, leaky=leaky, return_couplings=True, backend=backend)
    assert_close(c[0], torch.full((4, 3, 2), first))
    assert not torch.allclose(c[2], c[0], atol=0.1)
    assert (c.sum(3) < 1).all() if leaky else torch.allclose(c.sum(3), torch.ones(3, 4, 3))


@both
def test_shared_matrices_repeat_with_period_t(backend):
    u, weight = torch.randn(2, 12, 3), torch.randn(4, 5, 3, 6)
    assert_parity(
        partial(ops.dynamic_routing, backend=backend),
        lambda u, weight: ops.dynamic_routing(u, weight.repeat(3, 1, 1, 1), backend="reference"),
        (u, weight),
    )


@both
def test_padding_may_hold_anything(backend):
    u, weight = torch.randn(1, 6, 3), torch.randn(1, 4, 3, 5)
    padded = torch.cat([u, torch.full((1, 2, 3), torch.nan)], 1)
    route = partial(ops.dynamic_routing, backend=backend)
    mask = torch.arange(8).unsqueeze(0) < 6
    v, grad_u, grad_weight = with_gradients(partial(route, mask=mask), (padded, weight))
    assert_close([v, grad_u[:, :6], grad_weight], with_gradients(route, (u, weight)))
    assert not grad_u[:, 6:].any()
    assert not route(padded, weight, mask=mask, return_couplings=True)[1][:, :, 6:].any()


@both
def test_detach_treats_the_last_couplings_as_constants(backend):
    u, weight = torch.randn(2, 5, 3), torch.randn(5, 4, 3, 6)
    c = ops.dynamic_routing(u.double(), weight.double(), return_couplings=True)[1][-1]
    assert_parity(
        partial(ops.dynamic_routing, detach=True, backend=backend),
        lambda u, weight: ops.squash(torch.einsum("bij,bik,ijkd->bjd", c, u, weight)),
        (u, weight),
    )


@both
def test_attention_shares_each_output_among_the_inputs(backend):
    votes, weight = torch.randn(7, 2, 3, 4), torch.randn(2, 3, 3, 4)
    s, c = ops.attention_routing(votes, weight, return_couplings=True, backend=backend)
    logits = torch.stack([(weight[1, m] * votes[5, 1]).sum() for m in range(3)])
    assert_close(c[5, 1], logits.softmax(0))
    assert_close(s[5, 1], c[5, 1] @ votes[5, 1])


def test_the_references_have_first_and_second_derivatives_in_float64():
    shapes = (2, 4, 2), (2, 3, 2, 2), (3, 2), (2, 2, 3, 2), (2, 3, 3, 2)
    u, weight, bias, votes, attention = (torch.randn(s).double().requires_grad_() for s in shapes)

    def dynamic(u, weight, bias):
        return ops.dynamic_routing(u, weight, bias=bias, leaky=True)

    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(dynamic, (u, weight, bias))
        assert check(ops.attention_routing, (votes, attention))


def test_margin_loss_sums_over_classes_and_averages_over_the_batch():
    scores = torch.tensor([[0.5, 0.3], [0.95, 0.05]])
    assert ops.margin_loss(scores[:1], torch.tensor([0])).item() == pytest.approx(0.18)
    assert ops.margin_loss(scores, torch.tensor([0, 0])).item() == pytest.approx(0.09)
    assert ops.margin_loss(scores[:1], torch.tensor([[True, True]])).item() == pytest.approx(0.52)
    other = ops.margin_loss(scores[:1], torch.tensor([0]), m_plus=1, m_minus=0, absent_weight=1)
    assert other.item() == pytest.approx(0.34)
    assert ops.margin_loss(scores[:0], torch.zeros(0, dtype=torch.long)) == 0


def test_the_spread_loss_sums_over_pairs_of_a_true_and_a_wrong_class():
    a, labels = torch.tensor([[0.6, 0.5, 0.1], [0.2, 0.3, 0.9]]), torch.tensor([0, 1])
    expected = torch.tensor((0.3**2 + 0.3**2 + 1.0**2) / 2)
    torch.testing.assert_close(ops.spread_loss(a, labels, margin=0.4), expected)
    torch.testing.assert_close(ops.spread_loss(a, torch.eye(3)[labels], margin=0.4), expected)
    both = ops.spread_loss(a[:1], torch.tensor([[1, 0, 1]]), margin=0.4)
    torch.testing.assert_close(both, torch.tensor(0.3**2 + 0.8**2))


def test_the_exponential_squash_keeps_short_and_long_vectors():
    s = torch.tensor([[0.0, 0], [1e-10, 0], [0, 1e3]], requires_grad=True)
    out = exponential_squash(s)
    torch.testing.assert_close(out, s.clamp(max=1), atol=0, rtol=1e-6)
    assert torch.autograd.grad(out.sum(), s)[0].isfinite().all()
