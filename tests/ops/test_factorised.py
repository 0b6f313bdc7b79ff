from functools import partial

import pytest
import torch
from support.kernels import assert_parity, with_gradients

from torchcaps import ops
from torchcaps.ops import dynamic

# B, P, T, J, K, D
SHAPES = [(1, 4, 1, 1, 1, 1), (2, 150, 3, 10, 8, 16), (5, 17, 7, 37, 13, 5), (3, 48, 2, 6, 32, 16)]
OPTIONS = [
    {"iterations": 1},
    {"iterations": 2, "leaky": True},
    {"iterations": 5},
    {"detach": True},
    {"mask": torch.arange(3 * 42).view(3, 42) % 3 > 0},
]


def tensors(B, P, T, J, K, D):
    weight = torch.randn(T, J, K, D) * 2 * J / (P * T * D) ** 0.5
    return torch.randn(B, P * T, K) / K**0.5, weight, torch.randn(J, D) / 4, torch.rand(B, P * T)


def route(backend, u, weight, bias=None, activation=None, *, mask=None, **options):
    options = {"iterations": 3, "leaky": False, "detach": False} | options
    return dynamic.route(u, weight, activation, mask, bias, *options.values(), False, backend)[0]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "+".join(options))
def test_the_reference_is_the_papers_form_with_repeated_matrices(options):
    def routed(repeats, u, weight, bias):
        weight, keywords = weight.repeat(repeats, 1, 1, 1), options | {"return_couplings": True}
        return ops.dynamic_routing(u, weight, bias=bias, backend="reference", **keywords)

    assert_parity(partial(routed, 1), partial(routed, 21), tensors(3, 21, 2, 4, 6, 9)[:3])


@pytest.mark.parametrize("count", [2, 4], ids=["plain", "weighted"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_kernel_matches_the_reference_on_awkward_shapes(each_build, shape, count):
    assert_parity(partial(route, "cpu"), partial(route, "reference"), tensors(*shape)[:count])


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "+".join(options))
def test_the_kernel_matches_the_reference_with_every_option(each_build, options):
    fast, reference = (partial(route, backend, **options) for backend in ("cpu", "reference"))
    assert_parity(fast, reference, tensors(3, 21, 2, 4, 6, 9))


@pytest.mark.parametrize("positions", [1, 3])
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "+".join(options))
def test_activations_on_few_positions_go_through_the_sums_over_votes(
    each_build, monkeypatch, options, positions
):
    def fast(*given):
        with monkeypatch.context() as patched:
            patched.delattr(dynamic.factorised, "route")
            return route("cpu", *given, **options)

    reference = partial(route, "reference", **options)
    assert_parity(fast, reference, tensors(3, positions, 42 // positions, 4, 6, 9))


def test_an_empty_batch_and_a_nan_in_another_sample(each_build):
    u, weight, _, _ = tensors(3, 5, 2, 2, 4, 4)
    assert with_gradients(partial(route, "cpu"), (u[:0], weight))[2].count_nonzero() == 0
    u[1, 2, 0] = torch.nan
    assert route("cpu", u, weight).isnan().flatten(1).all(1).tolist() == [False, True, False]


def test_auto_saves_no_couplings():
    u, weight, _, _ = tensors(2, 400, 2, 10, 4, 4)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()), lambda _: None
    ):
        ops.dynamic_routing(u.requires_grad_(), weight)
    assert max(saved) == u.numel()
