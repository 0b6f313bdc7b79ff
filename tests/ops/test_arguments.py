"""Wrong arguments, and calls that a kernel must decline."""

import warnings

import pytest
import torch
from torch.testing import assert_close

from torchcaps import TorchcapsWarning, ops
from torchcaps._native import kernels
from torchcaps.ops import backends

U, WEIGHT = torch.ones(2, 6, 4), torch.ones(6, 3, 4, 5)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"u": U[0]}, "u: expected shape [B, I, K], received [6, 4]"),
        ({"u": U.long()}, "u: expected a floating-point dtype, received torch.int64"),
        ({"u": U.numpy()}, "u: expected a tensor, received ndarray"),
        ({"u": U.to_sparse()}, "u: expected a dense tensor, received layout torch.sparse_coo"),
        ({"weight": WEIGHT[:, :, :3]}, "expected shape [I, J, 4, D], received [6, 3, 3, 5]"),
        ({"weight": WEIGHT[:4]}, "6 input capsules, or a divisor of it, received [4, 3, 4, 5]"),
        ({"weight": WEIGHT[:, :0]}, "weight: expected no empty axis, received [6, 0, 4, 5]"),
        ({"weight": WEIGHT.double()}, "expected dtype torch.float32, received torch.float64"),
        ({"weight": WEIGHT.to("meta")}, "weight: expected device cpu, received meta"),
        ({"bias": torch.ones(5)}, "bias: expected shape [3, 5], received [5]"),
        ({"mask": torch.ones(2, 6)}, "mask: expected dtype torch.bool, received torch.float32"),
        ({"mask": torch.ones(6).bool()}, "mask: expected shape [2, 6], received [6]"),
        ({"iterations": 0}, "iterations: expected a whole number of at least 1, received 0"),
        ({"backend": "gpu"}, "expected one of auto, reference, cpu, triton, received 'gpu'"),
    ],
)
def test_dynamic_routing_gives_the_expected_and_the_received(backend, change, message):
    with pytest.raises((TypeError, ValueError)) as error:
        ops.dynamic_routing(**{"u": U, "weight": WEIGHT, "backend": backend, **change})
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        (ops.attention_routing, (U[0], WEIGHT), "expected shape [..., N, M, D], received [6, 4]"),
        (ops.attention_routing, (U, WEIGHT), "expected shape [2, 6, 6, 4], received [6, 3, 4, 5]"),
        (ops.margin_loss, (U[0], torch.arange(6)), "indices from 0 to 3, received 0 to 5"),
        (ops.margin_loss, (U[0], torch.ones(6)), "integer class indices, received torch.float32"),
        (ops.margin_loss, (U[0], torch.ones(6, 1)), "expected shape [6, 4], received [6, 1]"),
        (ops.margin_loss, (U[0], 2 * U[0]), "multi-hot values from 0 to 1, received 2.0"),
    ],
)
def test_the_other_ops_do_too(op, arguments, message):
    with pytest.raises((TypeError, ValueError)) as error:
        op(*arguments)
    assert message in str(error.value)


def test_the_registered_operators_check_what_they_pass_to_the_kernels():
    raw, image, kernel = torch.ops.torchcaps, torch.ones(1, 5, 5, 2), torch.ones(3, 2, 3, 3)
    plain, bias = [1, 1, 0, 0, 0, 0, 1, 0, 0, 0], torch.ones(3)
    assert raw.convolution_forward(image, kernel, bias, plain).shape == (1, 3, 3, 3)
    calls = [
        (raw.dynamic_routing_forward, U, WEIGHT[:, :, :3].clone(), None, 3, False, False),
        (raw.dynamic_routing_forward, U, WEIGHT[:4], None, 3, False, False),
        (raw.dynamic_routing_forward, U.half(), WEIGHT, None, 3, False, False),
        (raw.dynamic_routing_forward, U[:1].expand(2, 6, 4), WEIGHT, None, 3, False, False),
        (raw.dynamic_routing_backward, U, WEIGHT, torch.ones(3, 2, 3, 5), U, None, False, False),
        (raw.attention_routing_forward, U[None], WEIGHT, False),
        (raw.attention_routing_forward, U[None].long(), torch.ones(2, 6, 6, 4), False),
        (raw.convolution_forward, image, kernel, bias[:2], plain),
        (raw.convolution_forward, image.long(), kernel, bias, plain),
        (raw.convolution_forward, image, kernel, bias, [*plain[:8], 18, 18]),
        (raw.convolution_forward, image, kernel, bias, [1, 1, -1, *plain[3:]]),
        (raw.batch_norm_forward, image, bias, bias, None, 1e-5, True),
        (raw.squash_backward, U, U[:1]),
        (raw.dropout, U.long(), torch.ones(2).long(), 0.5),
    ]
    for op, *arguments in calls:
        with pytest.raises((TypeError, ValueError), match=r"expected|cannot"):
            op(*arguments)


@pytest.mark.parametrize(
    ("convert", "reason"), [(torch.Tensor.double, "float64"), (lambda t: t.to("meta"), "on meta")]
)
def test_a_named_back_end_says_why_it_declines_and_auto_falls_back(convert, reason):
    u, weight = convert(U), convert(WEIGHT)
    with pytest.raises(RuntimeError, match=f"cpu back end cannot take this call: .*{reason}"):
        ops.dynamic_routing(u, weight, backend="cpu")
    assert ops.dynamic_routing(u, weight).shape == (2, 3, 5)


def test_without_kernels_the_reference_runs_and_says_so_once(monkeypatch):
    monkeypatch.setattr(kernels, "missing", "no compiler")
    monkeypatch.setattr(backends, "_said_that_kernels_are_missing", False)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        results = [ops.dynamic_routing(U, WEIGHT) for _ in range(3)]
    assert [warning.category for warning in said] == [TorchcapsWarning]
    assert torch.equal(results[0], ops.dynamic_routing(U, WEIGHT, backend="reference"))
    with pytest.raises(RuntimeError, match="no compiler"):
        ops.dynamic_routing(U, WEIGHT, backend="cpu")


def test_second_derivatives_point_to_the_reference():
    u = U.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="backend='reference'"):
        torch.autograd.grad(ops.dynamic_routing(u, WEIGHT).sum(), u, create_graph=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_function_transforms_and_forward_mode_give_true_derivatives():
    u, weight, direction = torch.randn(2, 6, 4), torch.randn(6, 3, 4, 5) / 4, torch.randn(2, 6, 4)

    def total(u):
        return ops.dynamic_routing(u, weight).sum()

    (expected,) = torch.autograd.grad(total(u.requires_grad_()), u)
    assert_close(torch.func.vmap(torch.func.grad(total))(u.unsqueeze(1)).squeeze(1), expected)
    with torch.autograd.forward_ad.dual_level():
        dual = total(torch.autograd.forward_ad.make_dual(u, direction))
        tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
    assert_close(tangent, (expected * direction).sum())
