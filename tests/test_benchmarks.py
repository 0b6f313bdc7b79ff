"""The benchmark compares like with like."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from torchcaps import capsule_loss, ops
from torchcaps.ops.convolution import convolve


@pytest.fixture(autouse=True)
def _benchmarks_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", ["capsnet", "ar-capsnet"])
def test_the_textbook_baseline_is_the_same_network(name, channels_last):
    from textbook import Textbook

    baseline = Textbook(name, channels_last=channels_last).eval()
    images, labels = torch.rand(2, 1, 28, 28), torch.tensor([3, 8])
    with torch.no_grad():
        out = baseline.held(images, labels)
        assert_close(baseline(images), out.scores)
        assert_close(baseline(images, labels), capsule_loss(out, images, labels))


@pytest.mark.parametrize(
    "name", ["dynamic", "self-attention", "self-routing", "inverted-dot", "em"]
)
def test_the_textbook_routings_are_the_same_functions(name):
    import textbook

    u, weight = torch.randn(2, 20, 4), torch.randn(20, 3, 4, 5) / 4
    function, others = textbook.ROUTINGS[name], textbook.other_inputs(name, u, weight)
    assert_close(*(getattr(code, function)(u, weight, **others) for code in (textbook, ops)))


def test_each_contender_in_a_race_reports_time_and_memory():
    from speed import Contender, race

    codes = "textbook", "torchcaps"
    results = race([Contender("routing", code, batch=4, inputs=16, seconds=0) for code in codes])
    assert len(results) == 2
    assert all(each["ms"] > 0 and each["peak_mb"] > each["added_mb"] for each in results)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_convolutions_arithmetic_is_counted_on_either_back_end(backend):
    from arithmetic import operations

    x = torch.rand(2, 4, 6, 6, requires_grad=True)
    weight, bias = torch.rand(8, 4, 1, 1, requires_grad=True), torch.zeros(8)

    def step():
        convolve(x, weight, bias, (1, 1), ((0, 0), (0, 0)), backend=backend).sum().backward()

    # The output and two gradients, each a multiplication and an addition for every product.
    assert operations(step) == 3 * 2 * (2 * 6 * 6 * weight.numel())
