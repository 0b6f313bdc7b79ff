"""What "auto" makes of a kernel's trial. A stand-in takes the kernel's place."""

import logging
from dataclasses import dataclass, field

import pytest
import torch
from support.gpu import pretended_gpu

from torchcaps import ops
from torchcaps.ops import gpu, gpu_trial
from torchcaps.ops.attention import reference
from torchcaps.ops.dynamic import triton as dynamic

ROUTE = reference.route
TRIAL = [35, 40]  # The batches of a comparison, and then of a launch at full size.


@dataclass
class Card:
    warnings: list
    fault: str | None = None
    batches: list = field(default_factory=list)

    def forward(self, votes, weight, tensor_cores):
        self.batches.append(len(votes))
        if self.fault == "forward" or (self.fault == "large batch" and len(votes) == 40):
            raise RuntimeError("no C compiler")
        return tuple(out.contiguous() for out in ROUTE(votes.transpose(1, 2), weight))

    def backward(self, votes, weight, c, grad_s, grad_c, tensor_cores):
        if self.fault == "backward":
            raise RuntimeError("out of shared memory")
        grad = grad_c + torch.einsum("rmnd,rnd->rnm", votes, grad_s)
        grad = c * (grad - (c * grad).sum(2, keepdim=True))
        grad_votes = torch.einsum("rnm,rnd->rmnd", c, grad_s)
        grad_votes = grad_votes + torch.einsum("rnm,nmpd->rpnd", grad, weight)
        factor = {"wrong": 1.001, "nan": torch.nan}.get(self.fault, 1)
        return grad_votes, torch.einsum("rnm,rpnd->nmpd", grad, votes) * factor

    def takes_kernel(self, batch=40, channels=3):
        """Routes a batch forward and backward, and says whether its own call was the kernel's."""
        votes = torch.randn(batch, 2, channels, 4, requires_grad=True)
        weight = torch.randn(2, channels, channels, 4)
        s = ops.attention_routing(votes, weight)
        s.sum().backward()
        with torch.autocast("cpu", enabled=False):
            torch.testing.assert_close(s, ROUTE(votes, weight)[0])
        return "Triton" in s.grad_fn.next_functions[0][0].name()


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(gpu, "_missing_triton", lambda: None)
    with pretended_gpu() as caught:
        card = Card(caught)
        monkeypatch.setattr(gpu, "_resolve", lambda name: getattr(card, name.split(":")[1]))
        yield card


def test_a_kernel_that_is_right_is_taken_and_kept_for_all_batches(card):
    assert card.takes_kernel() and card.takes_kernel(batch=7)
    assert card.batches == [*TRIAL, 40, 7]
    assert not card.warnings


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("wrong", "attention routing's grad_weight has a relative error of 1.0e-03"),
        ("nan", "relative error of nan"),
        ("forward", "RuntimeError: no C compiler"),
        ("backward", "RuntimeError: out of shared memory"),
        ("large batch", "RuntimeError: no C compiler"),
    ],
)
def test_a_failed_check_warns_once_and_falls_back(card, fault, cause):
    card.fault = fault
    assert not any([card.takes_kernel(), card.takes_kernel(), card.takes_kernel(channels=5)])
    (warning,) = card.warnings
    assert cause in str(warning.message)


def test_a_pass_under_autocast_does_not_count_for_float32(card):
    card.fault = "wrong"
    with torch.autocast("cpu"):
        ops.attention_routing(torch.ones(40, 2, 3, 4), torch.ones(2, 3, 3, 4, requires_grad=True))
    assert not card.warnings
    assert not card.takes_kernel()


def test_inference_checks_no_backward_pass_and_does_not_vouch_for_it(card):
    card.fault = "backward"
    with torch.inference_mode():
        ops.attention_routing(torch.ones(40, 2, 3, 4), torch.ones(2, 3, 3, 4))
    assert (card.warnings, card.batches) == ([], [*TRIAL, 40])
    assert not card.takes_kernel()


def test_a_gradient_of_zero_is_no_fault(card):
    assert card.takes_kernel(channels=1)


@pytest.mark.parametrize(
    ("positions", "shape"), [(1, (4, 100, 8, 16)), (1, (16, 1000, 2, 16)), (49, (4, 10, 8, 1))]
)
def test_rounding_alone_fails_no_check(positions, shape):
    trial = dynamic._trial((4, positions), shape, (True, 3, False, False, True, False))
    in_float32 = trial._replace(kernel=trial.reference)
    assert gpu_trial.run(in_float32, torch.device("cpu"), True) is None


def test_the_trial_waits_out_a_graphs_capture_and_an_empty_batch(card, monkeypatch):
    with monkeypatch.context() as capture:
        capture.setattr(gpu, "_capturing", lambda device: True)
        assert not card.takes_kernel()
    assert not card.takes_kernel(batch=0)
    assert not card.batches
    assert card.takes_kernel()
    monkeypatch.setattr(gpu, "_capturing", lambda device: True)
    assert card.takes_kernel()


def test_compiling_is_announced_once(card, caplog):
    gpu._say_once_that_it_compiles.cache_clear()
    with caplog.at_level(logging.INFO, "torchcaps"):
        assert card.takes_kernel() and card.takes_kernel(channels=5)
    assert [message[:25] for message in caplog.messages] == ["Compiling the GPU kernels"]
