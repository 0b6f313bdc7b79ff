"""The Triton kernels compile for real GPUs, which needs no GPU."""

import pytest
from support import gpu as work

from torchcaps.ops import gpu

pytestmark = pytest.mark.skipif(gpu._missing_triton() is not None, reason="needs Triton")

FORWARD = ["sum_uniformly", "iterate", "squash", "iterate", "squash"]
BACKWARD = [*["iterate_backward", "squash_backward"] * 2, "gradients"]
KERNELS = {
    "dynamic": {*FORWARD, *BACKWARD},
    "attention": {"route", "logit_gradient", "gradients"},
}
PAPERS = {
    "dynamic": [(128, 1152, 8), (1152, 10, 8, 16)],
    "attention": [(100, 7, 7, 8, 8, 32), (8, 8, 8, 32)],
}
SMALLEST_SHARED_MEMORY = 99 * 1024  # Compute capability 8.6 and 8.9.
LARGEST_CARD = 132  # An H100's multiprocessors.


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    with work.triton_process(interpret=False, cache=tmp_path_factory.mktemp("triton")) as run:
        yield run


def assert_sound(kernels, op, capability, autocast=False):
    assert {kernel["name"] for kernel in kernels} == KERNELS[op]
    for kernel in kernels:
        assert kernel["is_binary"] and kernel["target"] == capability, kernel
        assert kernel["asks_for_fusion"], kernel
        assert kernel["shared_bytes"] <= SMALLEST_SHARED_MEMORY, kernel
        # Atomics would make sums differ between runs.
        assert not kernel["atomics"], kernel
        assert kernel["tensor_cores"] == (autocast and kernel["products"] > 0), kernel
        # An offset multiplied in 32 bits would wrap in a large tensor.
        assert not kernel["narrow_products"], kernel


@pytest.mark.parametrize(
    ("op", "capability", "autocast"),
    [("dynamic", 90, True), ("attention", 80, False), ("attention", 90, True)],
)
def test_the_papers_sizes_compile_and_fill_a_card(compiler, op, capability, autocast):
    kernels = compiler(work.compile_ahead, capability, op, PAPERS[op], autocast=autocast)
    assert_sound(kernels, op, capability, autocast)
    assert min(kernel["programs"] for kernel in kernels) >= 2 * LARGEST_CARD


def test_every_option_compiles_at_awkward_sizes_for_sm_80(compiler):
    sizes = [(1, 6, 67), (3, 1, 67, 35), (1, 35)]
    options = {"iterations": 2, "leaky": True, "return_couplings": True}
    kernels = compiler(work.compile_ahead, 80, "dynamic", sizes, **options)
    assert_sound(kernels, "dynamic", 80)
    # Lanes read a right factor's columns, so only along axis 1 do they reach different banks.
    assert set().union(*(kernel["fastest_axes_of_right_factors"] for kernel in kernels)) == {1}


@pytest.mark.parametrize(("M", "D"), [(1, 1), (256, 3)])
def test_attention_compiles_at_its_limits(compiler, M, D):
    kernels = compiler(work.compile_ahead, 90, "attention", [(1, 1, M, D), (1, M, M, D)])
    assert_sound(kernels, "attention", 90)


def test_capsnets_routing_takes_ten_kernels_and_two_transpositions(compiler):
    kernels, others = compiler(work.launches_of_both_passes, "dynamic", PAPERS["dynamic"])
    assert (kernels, others) == (FORWARD + BACKWARD, ["contiguous"] * 2)


def test_the_first_step_compiles_all_that_training_and_validation_need(compiler):
    counts = compiler(work.binaries_of_a_run, "capsnet", stem_channels=1)
    assert counts == {"first step": 6, "training": 6, "with float32 scores": 8}


@pytest.mark.parametrize(
    ("op", "sizes", "autocast", "options"),
    [
        ("dynamic", [(1152, 8), (1152, 10, 8, 16)], True, {}),
        ("dynamic", [(6, 3), (3, 3, 3, 5), (3, 5)], False, {"return_couplings": True}),
        ("dynamic", [(6, 3), (3, 3, 3, 5)], False, {"detach": True, "leaky": True}),
        ("attention", [(7, 3, 5, 9), (3, 5, 5, 9)], True, {}),
    ],
)
def test_the_check_runs_the_binaries_of_every_batch(compiler, op, sizes, autocast, options):
    checked, used = compiler(work.binaries_checked_and_used, op, sizes, autocast, **options)
    assert checked == used
    assert len(used) == len(KERNELS[op]) - ("detach" in options)
