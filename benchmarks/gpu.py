"""Checks and times everything on an NVIDIA GPU: the tests, short trainings and speed.py.

    python benchmarks/gpu.py > gpu.md

Prints one Markdown summary, and exits with 1 if a part failed. It needs pytest. Run nothing else
on the card meanwhile.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from speed import NETWORKS, machine

from torchcaps.ops.backends import describe_backends

ROOT = Path(__file__).parents[1]
TESTS = "tests/ops/test_triton.py", "tests/nn/test_layers.py", "-k", "cuda or a_gpu"
BACKENDS = "triton", "reference", "auto"


class FailedError(Exception):
    """Holds what a part printed."""


def python(*arguments: str) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise FailedError(done.stdout + done.stderr)
    return done


def tests() -> str:
    printed = python("-m", "pytest", "-q", "--tb=short", "-rs", *TESTS).stdout
    outcome = printed.splitlines()[-1]
    if "skipped" in outcome:  # They would have checked nothing.
        raise FailedError(printed)
    return outcome


def training(models: Sequence[str], backends: Sequence[str], *flags: str) -> str:
    """Each run starts from the same weights, so the back ends should end at like accuracies."""
    lines = [
        "| network | back end | first epoch, s | last epoch, images/s | validation accuracy |",
        "|---|---|---|---|---|",
    ]
    for model in models:
        for backend in backends:
            with TemporaryDirectory() as folder:
                choices = "--model", model, "--backend", backend, "--out", folder
                done = python("-m", "torchcaps", "train", *choices, *flags)
                epochs = Path(folder, "metrics.jsonl").read_text().splitlines()
            if "failed its check" in done.stderr:
                raise FailedError(done.stderr)
            first, last = json.loads(epochs[0]), json.loads(epochs[-1])
            lines.append(
                f"| {model} | {backend} | {first['seconds']:.1f} "
                f"| {last['images_per_second']:,.0f} | {last['validation_accuracy']:.2%} |"
            )
    return "\n".join(lines)


def speed(seconds: float) -> str:
    printed = python("benchmarks/speed.py", "--device", "cuda", "--seconds", str(seconds)).stdout
    return printed.partition("\n")[2].strip()  # Its first line names the machine again.


def summarise(parts: Mapping[str, Callable[[], str]]) -> list[str]:
    """Prints each part as it ends, and returns the titles of those that failed."""
    failed = []
    for title, part in parts.items():
        print(f"\n## {title}\n", flush=True)
        try:
            print(part(), flush=True)
        except FailedError as error:
            failed.append(title)
            ending = "\n".join(str(error).splitlines()[-60:])
            print(f"**Failed.** Its output ends:\n\n````text\n{ending}\n````", flush=True)
    print(f"\n**Failed: {', '.join(failed)}.**" if failed else "\nEvery part passed.")
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--epochs", type=int, default=3, help="of each training on mnist-sample")
    parser.add_argument("--seconds", type=float, default=2.0, help="of timing for each contender")
    arguments = parser.parse_args()
    if reason := describe_backends()["triton"]["reason"]:
        sys.exit(f"Nothing was checked or timed. This needs an NVIDIA GPU and Triton: {reason}.")
    import triton

    print(f"# torchcaps on a GPU\n\n{machine('cuda')}, Triton {triton.__version__}")
    flags = "--device", "cuda", "--epochs", str(arguments.epochs)
    parts = {
        "Tests": tests,
        "Training": lambda: training(list(NETWORKS), BACKENDS, *flags),
        "Speed": lambda: speed(arguments.seconds),
    }
    sys.exit(1 if summarise(parts) else 0)


if __name__ == "__main__":
    main()
