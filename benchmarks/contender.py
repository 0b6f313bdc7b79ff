"""Times one contender in this process, a turn at a time. speed.py starts it."""

import ctypes
import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import textbook
import torch

from torchcaps import capsule_loss, create_model, ops
from torchcaps.export import export_onnx
from torchcaps.ops.convolution import cpu

Step = Callable[[], object]


@dataclass(frozen=True)
class Contender:
    task: str  # "routing", "train", "infer" or "product"
    code: str  # "torchcaps", "textbook", "compiled" or "onnxruntime"
    model: str = "capsnet"
    routing: str = "dynamic"
    shape: Sequence[int] = (1, 28, 28)
    precision: str = "float32"
    batch: int = 128
    inputs: int = 1152
    matrices: int | None = None
    classes: int = 10
    python: str = sys.executable  # Another one may hold another release.
    device: str = "cpu"
    seconds: float = 5.0


def routing_step(c: Contender, batch: int, inputs: int) -> Step:
    u = ops.squash(torch.randn(batch, inputs, 8, device=c.device)).requires_grad_()
    weight = torch.randn(c.matrices or inputs, c.classes, 8, 16, device=c.device) / 10
    others = textbook.other_inputs(c.routing, u, weight.requires_grad_())
    route = getattr(ops if c.code == "torchcaps" else textbook, textbook.ROUTINGS[c.routing])
    route = torch.compile(route) if c.code == "compiled" else route

    def step() -> None:
        results = route(u, weight, **others)
        results = results if isinstance(results, tuple) else (results,)
        torch.autograd.grad(
            sum(each.square().sum() for each in results), (u, weight, *others.values())
        )

    return step


def product_step(c: Contender) -> Step:
    """Arithmetic and little else: torch's matrix product, or a convolution in the direct form."""
    dtype = getattr(torch, c.precision)
    if c.code != "torchcaps":
        matrix = torch.randn(2048, 2048, device=c.device).to(dtype)
        return lambda: matrix @ matrix
    x = torch.randn(128, 26, 26, 128).to(dtype).movedim(-1, 1)
    weight, bias = torch.randn(128, 128, 3, 3), torch.zeros(128)
    return lambda: cpu.convolve(x, weight, bias, (1, 1), ((0, 0), (0, 0)), tile=(0, 0))


def onnx_step(c: Contender) -> Step:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(create_model(c.model), path := Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(path, options)
    inputs = {session.get_inputs()[0].name: torch.rand(c.batch, *c.shape).numpy()}
    return lambda: session.run(None, inputs)


def model_step(c: Contender) -> Step:
    images = torch.rand(c.batch, *c.shape, device=c.device)
    labels = torch.randint(10, (c.batch,), device=c.device)
    compiled = c.code == "compiled"
    # Networks without a textbook form run on the reference, which is plain PyTorch.
    ours = c.code == "torchcaps" or c.model not in ("capsnet", "ar-capsnet")
    if ours:
        backend = "auto" if c.code == "torchcaps" else "reference"
        model = create_model(c.model, tuple(c.shape), backend=backend)
    else:
        model = textbook.Textbook(c.model, channels_last=compiled)
    model.to(c.device).train(c.task == "train")
    run = torch.compile(model) if compiled else model
    autocast = torch.autocast(c.device, torch.bfloat16, enabled=c.precision == "bfloat16")
    # A small rate keeps the weights near their start, so that every step does the same work.
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)

    def train() -> None:
        with autocast:
            out = run(images, labels)
            loss = capsule_loss(out, images, labels) if ours else out
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def infer() -> None:
        with torch.inference_mode(), autocast:
            run(images)

    return train if c.task == "train" else infer


def step_of(c: Contender) -> Step:
    if c.task == "routing":
        return routing_step(c, c.batch, c.inputs)
    if c.task == "product":
        return product_step(c)
    return onnx_step(c) if c.code == "onnxruntime" else model_step(c)


def peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def restart_peak(device: str) -> None:
    """Forgets the peak so far, and freed memory that a later step could reuse unseen."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    elif sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)
        Path("/proc/self/clear_refs").write_text("5")


def seconds(step: Step, device: str) -> float:
    start = time.perf_counter()
    step()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def serve(c: Contender, turns: Iterable[str]) -> Iterator[dict[str, Any]]:
    """Answers once it has warmed up, and after each turn of that many seconds of steps."""
    torch.manual_seed(0)
    step = step_of(c)
    # The compiler's memory, and that of loading code, is not the layer's. Scratch memory is.
    if c.code == "compiled" or c.device == "cuda":  # There, "auto" first tries the reference.
        step()
    elif c.task == "routing":
        routing_step(c, 2, 8 * (c.matrices or 1))()
    restart_peak(c.device)
    before = peak_bytes(c.device)
    for _ in range(2):
        seconds(step, c.device)
    yield {}
    for turn in turns:
        times = [seconds(step, c.device)]
        while sum(times) < float(turn):
            times.append(seconds(step, c.device))
        peak = peak_bytes(c.device)
        yield {"times": times, "peak_mb": peak / 1e6, "added_mb": (peak - before) / 1e6}


if __name__ == "__main__":
    for answer in serve(Contender(**json.loads(sys.argv[1])), sys.stdin):
        print(json.dumps(answer), flush=True)
