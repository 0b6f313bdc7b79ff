"""Times the routings, training steps and inference beside textbook PyTorch.

    python benchmarks/speed.py [routing routings train heads peak infer onnx growth] [--device cuda]
    python benchmarks/speed.py --release PYTHON    # beside another release, installed for PYTHON

Prints Markdown. Each contender runs in its own process; run nothing else meanwhile.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

import torch
from arithmetic import operations
from contender import Contender, step_of
from textbook import ROUTINGS

from torchcaps.ops.precision import has_fast_bfloat16
from torchcaps.training import info

NETWORKS = {"capsnet": "CapsNet", "ar-capsnet": "AR CapsNet"}
CODES = "textbook", "compiled", "torchcaps"
ROUNDS = 11
Rows = Iterator[Iterable[str]]


def race(contenders: Sequence[Contender]) -> list[dict[str, float]]:
    """Times each in its own process. They take turns, so that a busy spell slows them all alike."""
    script = Path(__file__).with_name("contender.py")
    with ExitStack() as stack:
        processes = []
        for contender in contenders:
            command = [contender.python, str(script), json.dumps(asdict(contender))]
            processes.append(
                stack.enter_context(Popen(command, stdin=PIPE, stdout=PIPE, text=True))
            )
            answer(processes[-1])
        seconds = contenders[0].seconds / ROUNDS
        rounds = [[answer(process, seconds) for process in processes] for _ in range(ROUNDS)]
    return [summary(turns) for turns in zip(*rounds, strict=True)]


def answer(process: Popen[str], turn: float | None = None) -> dict[str, Any]:
    assert process.stdin and process.stdout
    if turn is not None:
        print(turn, file=process.stdin, flush=True)
    return json.loads(process.stdout.readline() or sys.exit(f"a contender failed: {process.args}"))


def summary(turns: Sequence[dict[str, Any]]) -> dict[str, float]:
    low, median, high = statistics.quantiles(statistics.median(turn["times"]) for turn in turns)
    memory = {key: turns[-1][key] for key in ("peak_mb", "added_mb")}
    return {"ms": 1e3 * median, "spread_ms": 1e3 * (high - low), **memory}


def timing(result: dict[str, float]) -> tuple[str, str]:
    digits = 0 if result["ms"] >= 100 else 1
    return f"{result['ms']:.{digits}f}", f"{result['spread_ms']:.{digits}f}"


def ratio(slow: dict[str, float], fast: dict[str, float]) -> str:
    return f"{slow['ms'] / fast['ms']:.1f}×"


def precisions(device: str) -> tuple[str, ...]:
    return ("float32", "bfloat16") if has_fast_bfloat16(device) else ("float32",)


def routing(base: Contender) -> Rows:
    yield "routing layer", "ms", "spread", "added MB", "over textbook", "over compiled"
    results = race([replace(base, code=code) for code in CODES])
    for code, result in zip(CODES, results, strict=True):
        ratios = ratio(results[0], result), ratio(results[1], result)
        yield code, *timing(result), f"{result['added_mb']:.0f}", *ratios


def train(base: Contender) -> Rows:
    yield "training step", "code", "ms", "spread", "peak MB", "over textbook", "over compiled"
    available = precisions(base.device)
    entries = [("textbook", "float32"), ("compiled", available[-1])]
    entries += [("torchcaps", precision) for precision in available]
    steps = [
        replace(base, task="train", model=model, code=code, precision=precision)
        for model in NETWORKS
        for code, precision in entries
    ]
    timed = iter(race(steps))
    for name in NETWORKS.values():
        results = [next(timed) for _ in entries]
        for entry, result in zip(entries, results, strict=True):
            ratios = ratio(results[0], result), ratio(results[1], result)
            yield name, ", ".join(entry), *timing(result), f"{result['peak_mb']:.0f}", *ratios


def infer(base: Contender) -> Rows:
    yield "inference", "batch", "code", "ms", "spread", "peak MB", "over textbook"
    for model, name in NETWORKS.items():
        for batch, available in ((128, precisions(base.device)), (1, ("float32",))):
            step = replace(base, task="infer", model=model, batch=batch)
            entries = [("textbook", "float32"), *(("torchcaps", each) for each in available)]
            results = race([replace(step, code=code, precision=each) for code, each in entries])
            for entry, result in zip(entries, results, strict=True):
                figures = *timing(result), f"{result['peak_mb']:.0f}", ratio(results[0], result)
                yield name, str(batch), ", ".join(entry), *figures


def routings(base: Contender) -> Rows:
    yield "routing", "textbook, ms", "compiled, ms", "torchcaps, ms", "added MB", "over compiled"
    for name in list(ROUTINGS)[1:]:
        results = race([replace(base, routing=name, code=code) for code in CODES])
        times = [timing(result)[0] for result in results]
        yield f"`{name}`", *times, f"{results[2]['added_mb']:.0f}", ratio(*results[1:])


def heads(base: Contender) -> Rows:
    yield (
        "training step",
        "precision",
        "eager, ms",
        "compiled, ms",
        "torchcaps, ms",
        "over eager",
        "over compiled",
    )
    networks = {
        "`efficient-capsnet`": {"model": "efficient-capsnet"},
        "`capsule-head`, 32 signals of 500": {
            "model": "capsule-head",
            "shape": (1, 500),
            "batch": 32,
        },
    }
    for (title, network), precision in product(networks.items(), precisions(base.device)):
        step = replace(base, task="train", precision=precision, **network)
        *others, ours = race([replace(step, code=code) for code in CODES])
        times = [timing(result)[0] for result in (*others, ours)]
        yield title, precision, *times, *(ratio(other, ours) for other in others)


def peak(base: Contender) -> Rows:
    yield "training step", "precision", "GFLOP", "GFLOP/s", "peak, GFLOP/s", "share"
    # On some processors torch's product is far from the peak, so the kernels' own competes.
    codes = ("textbook", "torchcaps") if base.device == "cpu" else ("textbook",)
    for precision in precisions(base.device):
        step = replace(base, task="train", precision=precision)
        steps = [replace(step, model=each) for each in NETWORKS]
        products = [replace(step, task="product", code=code) for code in codes]
        work = {each: operations(step_of(each)) / 1e9 for each in steps + products}
        results = dict(zip(work, race(list(work)), strict=True))
        rates = {each: 1e3 * work[each] / results[each]["ms"] for each in work}
        most = max(rates[each] for each in products)
        for each in steps:
            figures = (f"{figure:.0f}" for figure in (work[each], rates[each], most))
            yield NETWORKS[each.model], precision, *figures, f"{rates[each] / most:.0%}"


def onnx(base: Contender) -> Rows:
    yield "one image", "onnxruntime, ms", "torchcaps, ms", "over onnxruntime"
    for model in (*NETWORKS, "ar-capsnet-small"):
        step = replace(base, task="infer", model=model, batch=1, device="cpu")
        results = race([replace(step, code="onnxruntime"), step])
        yield f"`{model}`", *(f"{result['ms']:.2f}" for result in results), ratio(*results)


def release(base: Contender, python: str) -> Rows:
    yield "work", "the other release, ms", "this one, ms", "over the other"
    work = {
        f"{name}'s step, {precision}": replace(base, task="train", model=model, precision=precision)
        for (model, name), precision in product(NETWORKS.items(), precisions(base.device))
    }
    for J in (10, 100):
        work[f"shared routing, J={J}"] = replace(
            base, batch=64, inputs=3136, matrices=16, classes=J
        )
    for title, each in work.items():
        results = race([replace(each, python=python), each])
        yield (
            title,
            *(timing(result)[0] for result in results),
            f"{results[0]['ms'] / results[1]['ms']:.2f}×",
        )


def growth(base: Contender) -> Rows:
    yield "routing at", "ms", "spread", "time grows", "added MB", "inputs + gradients, MB"
    changes = {}, {"batch": 1280}, {"inputs": 11520}, {"classes": 100}
    sizes = [replace(base, **change) for change in changes]
    results = race(sizes)
    for c, result in zip(sizes, results, strict=True):
        tensors = 2 * 4 * c.inputs * 8 * (c.batch + c.classes * 16) / 1e6
        memory = f"{result['added_mb']:.0f}", f"{tensors:.0f}"
        title = f"B={c.batch}, I={c.inputs}, J={c.classes}"
        yield title, *timing(result), ratio(result, results[0]), *memory


def machine(device: str) -> str:
    found = info()
    kernels = found["backends"]["cpu"]["instruction_set"]
    processor = f"{found['processor']}, {found['threads']} threads, {kernels} kernels"
    hardware = torch.cuda.get_device_name() if device == "cuda" else processor
    return f"{hardware}; torch {found['torch']}, Python {found['python']}"


def main() -> None:
    sections = {
        section.__name__: section
        for section in (routing, routings, train, heads, peak, infer, onnx, growth)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help="which tables to print; all by default")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seconds", type=float, default=5.0, help="of timing for each contender")
    parser.add_argument("--release", metavar="PYTHON", help="an interpreter with another release")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"unknown table {unknown.pop()!r}: expected some of {', '.join(sections)}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no NVIDIA GPU")
    base = Contender("routing", "torchcaps", device=arguments.device, seconds=arguments.seconds)
    print(machine(arguments.device))
    chosen = [sections[name] for name in arguments.sections]
    if arguments.release:
        chosen.append(partial(release, python=arguments.release))
    for section in chosen or sections.values():
        rows = section(base)
        header = list(next(rows))
        print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
        for row in rows:
            print("| " + " | ".join(row) + " |", flush=True)


if __name__ == "__main__":
    main()
