import math
import random
from functools import partial

import pytest
import torch
from support.kernels import TOLERANCE, assert_parity, relative_error, with_gradients

from torchcaps.ops.convolution import convolve, cpu, reference
from torchcaps.ops.convolution.plan import Plan, cheapest_tile, goes_by_rows, tile_sizes

NONE = (0, 0), (0, 0)
DIRECT = 0, 0

# The input's shape, output channels, kernel, stride, padding, groups, activation.
DIRECT_CASES = [
    ((5, 1, 28, 28), 40, (9, 9), (1, 1), NONE, 1, "relu"),
    ((3, 3, 11, 7), 70, (3, 3), (1, 1), ((1, 1), (1, 1)), 1, "none"),
    ((7, 48, 14, 14), 120, (3, 3), (2, 2), ((0, 1), (0, 1)), 3, "none"),
    ((131, 34, 3, 3), 66, (3, 3), (1, 1), NONE, 2, "none"),
    ((801, 15, 1, 1), 15, (1, 1), (1, 1), NONE, 3, "tanh"),
    ((2, 5, 12, 13), 7, (2, 1), (3, 4), ((2, 0), (0, 3)), 1, "none"),
    ((3, 4, 50), 6, (5,), (2,), ((2, 1),), 2, "tanh"),
    # Few rows and many weights, which take dot products.
    ((1, 33, 20, 20), 35, (9, 9), (2, 2), NONE, 1, "relu"),
    ((1, 57, 3, 4), 57, (5, 3), (2, 2), ((1, 1), (0, 0)), 3, "tanh"),  # A single row.
    ((2, 64, 7, 7), 90, (7, 7), (1, 1), NONE, 2, "none"),
]
# The same, with transform sizes in place of groups.
SPECTRAL_CASES = [
    ((5, 40, 20, 20), 35, (9, 9), (2, 2), NONE, (10, 10), "none"),
    ((3, 8, 28, 28), 70, (9, 9), (2, 2), NONE, (14, 14), "relu"),
    ((2, 8, 32, 24), 16, (9, 9), (2, 2), NONE, (16, 12), "none"),
    ((35, 3, 25, 31), 5, (9, 9), (2, 2), NONE, (8, 6), "none"),  # Several blocks of rows.
    ((2, 17, 13, 16), 9, (5, 7), (1, 3), ((2, 2), (0, 3)), (8, 4), "tanh"),
    ((3, 61, 9, 10), 20, (3, 3), (1, 1), ((1, 1), (1, 1)), (6, 8), "none"),  # Pairs of vectors.
    ((3, 6, 45), 4, (11,), (1,), ((5, 5),), (2, 16), "none"),
]


@pytest.fixture(params=[False, True], ids=["by channels", "by rows"])
def each_division(request, monkeypatch):
    monkeypatch.setattr(cpu, "goes_by_rows", lambda *_: request.param)
    monkeypatch.setattr(cpu, "_plan_for", cpu._plan_for.__wrapped__)


def check(shape, outputs, kernel, stride, padding, groups, activation, tile, dtype):
    inputs = shape[1] // groups
    weight = torch.randn(outputs, inputs, *kernel) / math.sqrt(inputs * math.prod(kernel))
    tensors = torch.randn(shape).to(dtype), weight, torch.randn(outputs)
    settings = {"stride": stride, "padding": padding, "groups": groups}
    fast = partial(cpu.convolve, **settings, activation=activation, tile=tile)
    if activation == "relu":
        # Rounding may put a value on either side of the kink; the gradient follows the output.
        passed = fast(*tensors) > 0
        rectified = reference.convolve(
            *(t.double() for t in tensors), **settings, activation="relu"
        )
        assert relative_error(fast(*tensors), rectified) <= TOLERANCE[dtype]

        def slow(*leaves):
            return reference.convolve(*leaves, **settings) * passed
    else:
        slow = partial(reference.convolve, **settings, activation=activation)
    assert_parity(fast, slow, tensors, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("case", DIRECT_CASES, ids=str)
def test_the_direct_form_matches_the_reference(each_build, case, dtype):
    check(*case, DIRECT, dtype)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("case", SPECTRAL_CASES, ids=str)
def test_the_spectral_form_matches_the_reference(each_build, each_division, case, dtype):
    *sizes, tile, activation = case
    check(*sizes, 1, activation, tile, dtype)


@pytest.mark.parametrize("threads", [1, 3])
def test_both_forms_match_on_random_shapes(each_build, each_division, set_threads, threads):
    set_threads(threads)
    draw = random.Random(threads)
    for _ in range(25):
        kernel, stride = [(draw.randint(1, most), draw.randint(1, most)) for most in (6, 3)]
        padding = tuple((draw.randrange(width), draw.randrange(width)) for width in kernel)
        size = [width + draw.randrange(12) for width in kernel]
        sizes = [tile_sizes(*axis) for axis in zip(kernel, stride, strict=True)]
        tile = tuple(map(draw.choice, sizes)) if all(sizes) and draw.random() < 0.6 else DIRECT
        groups = draw.randint(1, 3) if tile == DIRECT else 1
        shape = draw.randint(1, 5), groups * draw.randint(1, 35), *size
        outputs, dtype = groups * draw.randint(4, 70), draw.choice(list(TOLERANCE))
        check(shape, outputs, kernel, stride, padding, groups, "none", tile, dtype)


@pytest.mark.parametrize("tile", [DIRECT, (10, 10)])
def test_parameter_gradients_do_not_depend_on_the_inputs(each_build, each_division, tile):
    x, weight, bias = torch.randn(3, 4, 20, 20), torch.randn(5, 4, 9, 9), torch.randn(5)
    fast = partial(cpu.convolve, stride=(2, 2), padding=NONE, tile=tile)
    alone = with_gradients(partial(fast, x), (weight, bias))[1:]
    together = with_gradients(fast, (x, weight, bias))[2:]
    assert all(torch.equal(*pair) for pair in zip(alone, together, strict=True))


def test_tanh_is_accurate_for_tiny_and_huge_values(each_build):
    x = torch.tensor([-1e30, -20, -0.3, -1e-6, 0, 1e-20, 1e-3, 0.2, 0.7, 5, torch.inf, torch.nan])
    y = cpu.convolve(
        x.view(-1, 1, 1, 1), torch.ones(1, 1, 1, 1), torch.zeros(1), (1, 1), NONE, 1, "tanh"
    )
    torch.testing.assert_close(y.flatten(), x.tanh(), rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("batch", "side", "tile"),
    [(128, 20, 10), (128, 24, 12), (128, 28, 14), (128, 32, 16), (1, 20, 0)],
)
def test_primary_capsules_take_the_spectral_form_unless_the_batch_is_small(batch, side, tile):
    out = (side - 9) // 2 + 1
    plan = Plan(batch, side, side, 1, 256, 256, 9, 9, 2, 2, 0, 0, out, out, 0)
    assert cheapest_tile(plan) == (tile, tile)


def test_a_small_kernel_takes_small_tiles_by_rows_unless_there_is_a_matrix_unit():
    plan = Plan(128, 28, 28, 1, 64, 64, 3, 3, 1, 1, 1, 1, 28, 28, 0)
    assert cheapest_tile(plan) == (6, 6) and goes_by_rows(plan, 6, 6)
    assert cheapest_tile(plan, on_matrix_unit=True) == DIRECT


def test_an_empty_batch_and_a_volume_work_on_the_cpu_back_end():
    weight, bias = torch.randn(4, 2, 3, 3), torch.randn(4)
    empty = convolve(torch.randn(0, 2, 5, 5), weight, bias, (1, 1), NONE, backend="cpu")
    assert empty.shape == (0, 4, 3, 3)
    volume = torch.randn(1, 2, 3, 5, 5), weight.unsqueeze(2), bias, (1, 1, 1), ((0, 0), *NONE)
    assert torch.equal(convolve(*volume, backend="cpu"), reference.convolve(*volume))


@pytest.mark.parametrize(
    ("size", "kernel", "stride", "zeros"),
    [
        (28, 3, 1, (1, 1)),
        (28, 3, 2, (0, 1)),
        (7, 3, 2, (1, 1)),
        (5, 4, 1, (1, 2)),
        (6, 1, 2, (0, 0)),
    ],
)
def test_same_padding_puts_the_odd_zero_last(size, kernel, stride, zeros):
    assert reference.same_padding([size], [kernel], [stride]) == (zeros,)
