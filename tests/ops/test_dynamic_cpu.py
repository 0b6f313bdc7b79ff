from functools import partial

import pytest
import torch
from support.kernels import assert_parity, with_gradients

from torchcaps import ops

# B, I, T, J, K, D
SHAPES = [
    (1, 1, 1, 1, 1, 1),
    (1, 150, 75, 10, 8, 21),
    (3, 7, 7, 2, 5, 3),
    (17, 150, 150, 10, 8, 16),
    (33, 45, 9, 5, 13, 21),
    (2, 200, 1, 3, 4, 4),
    (16, 64, 32, 37, 3, 5),
]
OPTIONS = [
    {"iterations": 1},
    {"iterations": 2, "leaky": True},
    {"iterations": 5},
    {"detach": True},
    {"detach": True, "iterations": 1, "leaky": True},
    {"return_couplings": True},
    {"return_couplings": True, "leaky": True, "mask": torch.arange(19 * 70).view(19, 70) % 3 > 0},
]


def tensors(B, I, T, J, K, D):
    scale = 2 * J / (I * D) ** 0.5
    return torch.randn(B, I, K) / K**0.5, torch.randn(T, J, K, D) * scale, torch.randn(J, D) / 4


def route(backend, u, weight, bias=None, **options):
    return ops.dynamic_routing(u, weight, bias=bias, backend=backend, **options)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_matches_the_reference_on_awkward_shapes(each_build, shape):
    assert_parity(partial(route, "cpu"), partial(route, "reference"), tensors(*shape)[:2])


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "+".join(options))
@pytest.mark.parametrize(("B", "K", "D"), [(1, 6, 9), (2, 8, 16), (19, 6, 9), (19, 8, 16)])
def test_matches_the_reference_with_every_option(each_build, options, B, K, D):
    options = {name: value[:B] if name == "mask" else value for name, value in options.items()}
    fast, reference = (partial(route, backend, **options) for backend in ("cpu", "reference"))
    assert_parity(fast, reference, tensors(B, 70, 35, 4, K, D))


def test_zero_capsules_have_the_references_gradient(each_build):
    u, weight, _ = tensors(3, 5, 5, 2, 4, 4)
    u[1] = 0
    assert_parity(partial(route, "cpu"), partial(route, "reference"), (u, weight))


def test_nan_stays_in_its_own_sample(each_build):
    u, weight, _ = tensors(3, 5, 5, 2, 4, 4)
    u[1, 2, 0] = torch.nan
    assert route("cpu", u, weight).isnan().flatten(1).all(1).tolist() == [False, True, False]


@pytest.mark.parametrize(("B", "I"), [(0, 6), (1, 0), (2, 0)])
def test_an_empty_input_gives_zeros(each_build, B, I):
    u, weight = torch.randn(B, I, 4), torch.randn(3, 2, 4, 5)
    v, grad_u, grad_weight = with_gradients(partial(route, "cpu"), (u, weight))
    assert torch.equal(v, torch.zeros(B, 2, 5)) and grad_u.shape == u.shape
    assert torch.equal(grad_weight, torch.zeros_like(weight))


def test_inputs_need_not_be_contiguous():
    u = torch.randn(6, 8, 5).permute(2, 0, 1)[:, :, ::2]
    weight, bias = torch.randn(3, 4, 2, 6).permute(3, 2, 1, 0), torch.randn(3).expand(2, 3)
    assert_parity(partial(route, "cpu"), partial(route, "reference"), (u, weight, bias))


@pytest.mark.parametrize("threads", [1, 3])
def test_gives_the_same_bits_on_every_run(set_threads, threads):
    set_threads(threads)
    inputs = tensors(40, 300, 300, 6, 8, 8)
    first, *others = (with_gradients(partial(route, "cpu"), inputs) for _ in range(4))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))
    assert_parity(partial(route, "cpu"), partial(route, "reference"), inputs)


def test_accumulates_in_float32_under_autocast():
    u, weight, _ = tensors(4, 500, 500, 3, 8, 8)
    with torch.autocast("cpu"):
        mixed = route("cpu", u.bfloat16(), weight)
    assert torch.equal(mixed, route("cpu", u.bfloat16().float(), weight))


def test_auto_runs_the_kernel_and_saves_nothing_as_large_as_the_votes():
    u, weight, _ = tensors(8, 64, 64, 10, 8, 16)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()), lambda _: None
    ):
        ops.dynamic_routing(u.requires_grad_(), weight)
    assert sum(saved) == u.numel() + weight.numel() + 3 * 8 * 10 * 16


@pytest.mark.filterwarnings("ignore:Input #")
def test_gradients_match_finite_differences():
    inputs = [tensor.requires_grad_() for tensor in tensors(2, 4, 2, 3, 2, 3)]
    assert torch.autograd.gradcheck(partial(route, "cpu"), inputs, eps=2e-3, atol=1e-3, rtol=1e-2)
