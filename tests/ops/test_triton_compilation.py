"""The Triton kernels compile for real GPUs, which needs no GPU."""

import pytest
from support import gpu as work

from torchcaps.ops import gpu

pytestmark = pytest.mark.skipif(gpu._missing_triton() is not None, reason="needs Triton")

SQUASHES = {"squash", "squash_backward"}
KERNELS = {
    "dynamic": {"sum_votes", "couple", "input_gradient", "weight_gradient"} | SQUASHES,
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


def assert_sound(kernels, op, capability):
    assert {kernel["name"] for kernel in kernels} == KERNELS[op]
    for kernel in kernels:
        assert kernel["is_binary"] and kernel["target"] == capability, kernel
        assert kernel["asks_for_fusion"], kernel
        assert kernel["shared_bytes"] <= SMALLEST_SHARED_MEMORY, kernel
        # Atomics would make sums differ between runs, and tensor cores would round to TF32.
        assert not kernel["atomics_or_tensor_cores"], kernel
        # An offset multiplied in 32 bits would wrap in a large tensor.
        assert not kernel["narrow_products"], kernel


@pytest.mark.parametrize(
    ("op", "capability"), [("dynamic", 90), ("attention", 80), ("attention", 90)]
)
def test_the_papers_sizes_compile_and_fill_a_card(compiler, op, capability):
    kernels = compiler(work.compile_ahead, capability, op, PAPERS[op])
    assert_sound(kernels, op, capability)
    assert min(kernel["programs"] for kernel in kernels) >= 2 * LARGEST_CARD


def test_every_option_compiles_at_awkward_sizes_for_sm_80(compiler):
    sizes = [(1, 6, 67), (3, 1, 67, 35), (1, 35)]
    options = {"iterations": 2, "leaky": True, "return_couplings": True}
    assert_sound(compiler(work.compile_ahead, 80, "dynamic", sizes, **options), "dynamic", 80)


@pytest.mark.parametrize(("M", "D"), [(1, 1), (256, 3)])
def test_attention_compiles_at_its_limits(compiler, M, D):
    kernels = compiler(work.compile_ahead, 90, "attention", [(1, 1, M, D), (1, M, M, D)])
    assert_sound(kernels, "attention", 90)
