import gc
import signal

import pytest
import torch

from torchcaps._native import kernels, use_instruction_set
from torchcaps._native.library import INSTRUCTION_SETS
from torchcaps.data.io import formats
from torchcaps.models import registry
from torchcaps.nn.routing import registry as routings

# torch's compilers and exporters keep millions of objects, which each full collection visits.
gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _ctrl_c_interrupts():
    """A shell makes a command that it starts in the background ignore SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def _own_registries(monkeypatch):
    """What a test registers is gone after it."""
    monkeypatch.setattr(registry, "_MODELS", dict(registry._MODELS))
    monkeypatch.setattr(routings, "_routings", dict(routings._routings))
    monkeypatch.setattr(formats, "FORMATS", list(formats.FORMATS))


@pytest.fixture(params=INSTRUCTION_SETS)
def each_build(request):
    """Runs a test on each build of the kernels, with every fresh buffer full of NaN."""
    assert kernels.missing is None, kernels.missing
    if request.param not in kernels.usable:
        pytest.skip(f"{request.param} was not built, or this processor lacks it")
    # The deterministic mode makes torch.empty fill its result with NaN.
    torch._C._set_deterministic_algorithms(True)
    with use_instruction_set(request.param, poison=True):
        yield
    torch._C._set_deterministic_algorithms(False)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
