"""Why the Triton back end declines a call."""

import subprocess
import sys

import pytest
import torch

from torchcaps import ops
from torchcaps.ops import gpu


def route(dtype=torch.float32, size=4):
    u, weight = torch.ones(1, 2, 3, dtype=dtype), torch.ones(2, 2, 3, size, dtype=dtype)
    return ops.dynamic_routing(u, weight, backend="triton")


@pytest.fixture
def compiling_triton(monkeypatch):
    pytest.importorskip("triton")
    if gpu._interpreting():
        pytest.skip("Triton was imported as an interpreter")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def test_cpu_tensors_need_the_interpreter(compiling_triton):
    with pytest.raises(RuntimeError, match=r"on cpu.*NVIDIA GPU.*TRITON_INTERPRET=1"):
        route()
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        ops.attention_routing(torch.ones(1, 2, 3), torch.ones(1, 2, 2, 3), backend="triton")


def test_the_interpreter_cannot_be_chosen_late(compiling_triton, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(RuntimeError, match="before Python starts"):
        route()


def test_without_triton_the_remedy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(RuntimeError, match="pip install triton"):
        route()
    assert not gpu.describe()["available"]
    assert "pip install triton" in gpu.describe()["reason"]


def test_calls_beyond_the_kernels_are_named():
    with pytest.raises(RuntimeError, match=r"float32, not torch\.float64"):
        route(torch.float64)
    with pytest.raises(RuntimeError, match="at most 4096 elements"):
        route(size=4097)
    with pytest.raises(RuntimeError, match="at most 256 input channels"):
        ops.attention_routing(torch.ones(1, 257, 1), torch.ones(1, 257, 257, 1), backend="triton")
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.vmap(lambda _: route())(torch.ones(2))


@pytest.mark.parametrize(("capability", "reason"), [((7, 5), "this GPU has 7.5"), ((8, 0), None)])
def test_a_gpu_must_be_recent(monkeypatch, capability, reason):
    monkeypatch.setattr(gpu, "_missing_triton", lambda: None)
    monkeypatch.setattr(gpu, "_missing_gpu", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    description = gpu.describe()
    assert description["available"] == (reason is None)
    assert reason is None or reason in description["reason"]


def test_describing_and_routing_on_the_cpu_import_no_compiler():
    program = """
import sys, torch
from torchcaps import ops
from torchcaps.ops import gpu
gpu.describe()
ops.dynamic_routing(torch.ones(1, 2, 3), torch.ones(2, 2, 3, 4))
assert not {"triton", "torch._dynamo", "torch._inductor"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
