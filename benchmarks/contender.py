"""Times one contender in this process, a turn at a time. speed.py starts it."""

import ctypes
import json
import resource
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import textbook
import torch

from torchcaps import capsule_loss, create_model, ops

Step = Callable[[], object]


@dataclass(frozen=True)
class Contender:
    task: str  # "routing", "train" or "infer"
    code: str  # "torchcaps", "textbook" or "compiled"
    model: str = "capsnet"
    precision: str = "float32"
    batch: int = 128
    inputs: int = 1152
    classes: int = 10
    device: str = "cpu"
    seconds: float = 5.0


def routing_step(c: Contender, batch: int, inputs: int) -> Step:
    u = ops.squash(torch.randn(batch, inputs, 8, device=c.device)).requires_grad_()
    weight = (
        torch.empty(inputs, c.classes, 8, 16, device=c.device).normal_(std=0.1).requires_grad_()
    )
    route = ops.dynamic_routing if c.code == "torchcaps" else textbook.dynamic_routing
    route = torch.compile(route) if c.code == "compiled" else route
    return lambda: torch.autograd.grad(route(u, weight).square().sum(), (u, weight))


def model_step(c: Contender) -> Step:
    images = torch.rand(c.batch, 1, 28, 28, device=c.device)
    labels = torch.randint(10, (c.batch,), device=c.device)
    ours, compiled = c.code == "torchcaps", c.code == "compiled"
    model = create_model(c.model) if ours else textbook.Textbook(c.model, channels_last=compiled)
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
    step = routing_step(c, c.batch, c.inputs) if c.task == "routing" else model_step(c)
    # The compiler's memory, and that of loading code, is not the layer's. Scratch memory is.
    if c.code == "compiled" or c.device == "cuda":  # There, "auto" first tries the reference.
        step()
    elif c.task == "routing":
        routing_step(c, 2, 8)()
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
