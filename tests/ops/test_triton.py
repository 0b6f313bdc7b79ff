"""The Triton kernels' results: in the interpreter, and on a GPU where there is one."""

from functools import partial

import pytest
import torch
from support import gpu as work

from torchcaps import ops
from torchcaps.ops import gpu

pytestmark = pytest.mark.skipif(gpu._missing_triton() is not None, reason="needs Triton")
needs_gpu = pytest.mark.skipif(not gpu.describe()["available"], reason="needs an NVIDIA GPU")


@pytest.fixture(scope="module")
def interpreter(tmp_path_factory):
    with work.triton_process(interpret=True, cache=tmp_path_factory.mktemp("triton")) as run:
        yield run


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=needs_gpu)])
def run(request):
    if request.param == "interpreter":
        return partial(request.getfixturevalue("interpreter"), device="cpu")
    return lambda function, *args, **kwargs: function(*args, **kwargs, device="cuda")


def assert_small(errors):
    assert errors and all(error <= 1e-5 for error in errors.values()), errors


OPS = "dynamic", "attention"
EVERY_OPTION = {"bias": True, "leaky": True, "return_couplings": True}
# (B, I, T, J, K, D) and the options.
DYNAMIC_CASES = {
    "plain": ((3, 9, 9, 3, 4, 5), {}),
    "every option, shared matrices": ((3, 10, 5, 2, 3, 5), EVERY_OPTION | {"iterations": 4}),
    "one iteration": ((2, 4, 4, 3, 2, 3), EVERY_OPTION | {"iterations": 1}),
    "detached": ((2, 4, 2, 3, 2, 3), EVERY_OPTION | {"detach": True}),
    "detached, one iteration": ((2, 4, 4, 2, 2, 3), {"detach": True, "iterations": 1}),
    "masked": ((3, 4, 2, 2, 3, 4), {"mask": True, "return_couplings": True}),
    "sizes of one": ((1, 1, 1, 1, 1, 1), EVERY_OPTION),
    "several batch tiles": ((67, 2, 1, 2, 2, 3), {"iterations": 2, "return_couplings": True}),
    "several capsule tiles": ((1, 19, 19, 2, 5, 2), {"iterations": 2, "return_couplings": True}),
    "wide capsules": ((2, 1, 1, 2, 67, 35), {"iterations": 2}),
    "zero capsules": ((2, 3, 3, 2, 2, 3), {"scale": 0.0}),
    "logits that would overflow": ((2, 3, 3, 2, 2, 3), {"scale": 200.0, "detach": True}),
    "empty batch": ((0, 4, 2, 2, 3, 4), EVERY_OPTION),
    "no inputs": ((2, 0, 2, 2, 3, 4), EVERY_OPTION),
    "compiled": ((2, 4, 2, 2, 3, 4), EVERY_OPTION | {"compiled": True, "iterations": 2}),
}
# (..., N, M, D) and the options.
ATTENTION_CASES = {
    "plain": ((2, 3, 2, 3, 5), {}),
    "no leading axis": ((2, 3, 4), {"return_couplings": True}),
    "sizes of one": ((1, 1, 1, 1), {"return_couplings": True}),
    "several row tiles": ((35, 2, 2, 3), {"return_couplings": True}),
    "many channels, wide capsules": ((2, 1, 17, 11), {"return_couplings": True}),
    "empty batch": ((0, 2, 3, 4), {"return_couplings": True}),
    "compiled": ((2, 2, 3, 4), {"compiled": True, "return_couplings": True}),
}


@pytest.mark.parametrize("case", DYNAMIC_CASES)
def test_dynamic_routing_matches_the_reference(run, case):
    sizes, options = DYNAMIC_CASES[case]
    assert_small(run(work.dynamic_errors, sizes, **options))


@pytest.mark.parametrize("case", ATTENTION_CASES)
def test_attention_routing_matches_the_reference(run, case):
    sizes, options = ATTENTION_CASES[case]
    assert_small(run(work.attention_errors, sizes, **options))


def test_sums_that_take_several_steps_in_each_program(run):
    assert_small(run(work.with_few_programs, work.dynamic_errors, (9, 20, 4, 2, 4, 3)))
    assert_small(run(work.with_few_programs, work.attention_errors, (50, 2, 2, 3)))


def test_a_first_sum_in_many_parts_gets_its_own_squash(run):
    assert_small(run(work.with_short_parts, work.dynamic_errors, (2, 3, 3, 2, 50, 3), iterations=2))


@pytest.mark.parametrize(
    ("errors", "sizes"),
    [(work.dynamic_errors, (3, 8, 8, 3, 8, 16)), (work.attention_errors, (5, 2, 8, 16))],
)
def test_autocast_takes_tensor_cores_within_its_tolerance(run, errors, sizes):
    found = run(work.under_autocast, errors, sizes, return_couplings=True)
    assert all(1e-5 < error <= 2e-2 for error in found.values()), found


def test_attention_survives_logits_that_would_overflow(run):
    errors = run(work.attention_errors, (4, 2, 3, 4), scale=300.0, return_couplings=True)
    assert_small({name: errors[name] for name in ("out", "couplings", "grad_votes")})


@pytest.mark.parametrize(
    "name", sorted(path.stem for op in OPS for path in work.ORACLE.glob(f"{op}_*.npz"))
)
def test_the_authors_outputs_and_gradients(run, name):
    assert_small(run(work.with_few_programs, work.oracle_errors, name))


def test_training_follows_the_reference(run):
    losses = run(work.with_few_programs, work.training_losses, "triton")
    assert losses == pytest.approx(run(work.training_losses, "reference"), rel=1e-5)
    assert losses[-1] < losses[0]


def test_what_is_saved_does_not_grow_with_the_inputs(run):
    B, J, D = 2, 2, 4
    assert run(work.saved_for_backward, (B, 30, 30, J, 2, D)) == 5 * B * J * D


def test_second_derivatives_point_to_the_reference(run):
    with pytest.raises(RuntimeError, match="backend='reference'"):
        run(work.second_derivative)


@pytest.mark.parametrize(
    ("op", "compiled"), [("attention", False), ("attention", True), ("dynamic", True)]
)
def test_auto_checks_a_kernel_once_and_then_takes_it(interpreter, op, compiled):
    seen = interpreter(work.auto_with_real_kernels, op, compiled=compiled)
    assert (seen["warnings"], seen["batches"]) == ([], [2, 6, 6, 7, 8])
    assert seen["error"] <= 1e-5
    assert seen["same_random_state"]


def test_auto_never_takes_the_interpreter(interpreter):
    seen = interpreter(work.auto_with_real_kernels, "dynamic", interpreter=True)
    assert (seen["warnings"], seen["batches"]) == ([], [])


@needs_gpu
def test_the_papers_sizes_on_a_gpu():
    assert_small(work.dynamic_errors((128, 1152, 1152, 10, 8, 16), device="cuda"))
    assert_small(work.attention_errors((100, 7, 7, 8, 8, 32), device="cuda"))


@needs_gpu
def test_the_papers_sizes_on_a_gpus_tensor_cores():
    for errors, sizes in (
        (work.dynamic_errors, (128, 1152, 1152, 10, 8, 16)),
        (work.attention_errors, (100, 7, 7, 8, 8, 32)),
    ):
        found = work.under_autocast(errors, sizes, device="cuda")
        assert all(error <= 2e-2 for error in found.values()), found


@needs_gpu
def test_a_gpu_passes_the_check_and_repeats_itself_exactly():
    u = torch.randn(128, 1152, 8, device="cuda", requires_grad=True)
    weight = torch.randn(32, 10, 8, 16, device="cuda", requires_grad=True)
    ops.dynamic_routing(u, weight)
    assert not gpu._faults
    results = []
    for _ in range(2):
        v = ops.dynamic_routing(u, weight, backend="triton")
        results.append((v, *torch.autograd.grad(v.sum(), (u, weight))))
    assert all(map(torch.equal, *results))


@needs_gpu
def test_a_cuda_graph_replays_a_gpus_routing():
    u, weight = torch.randn(16, 64, 8, device="cuda"), torch.randn(64, 10, 8, 16, device="cuda")
    ops.dynamic_routing(u, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        v = ops.dynamic_routing(u, weight)
    u.normal_(0, 0.1)
    graph.replay()
    assert work.error(v, ops.dynamic_routing(u, weight)) <= 1e-5
