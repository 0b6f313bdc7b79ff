"""Measure the peak resident memory of `torchcaps predict`, as the pictures grow in number.

Each command runs in a process of its own, with a small untrained CNN of many classes, on random
28×28 PNG files. Its output is thrown away.
"""

import argparse
import multiprocessing
import os
import platform
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from data_memory import peak_megabytes
from PIL import Image


def write_run(run: Path, classes: int) -> None:
    import torchcaps

    torchcaps.save(torchcaps.create_model("cnn", num_classes=classes, stem_channels=4), run)


def measure(arguments: list[str]) -> float:
    from torchcaps.cli import main

    for stream in sys.stdout, sys.stderr:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    if main(["predict", *arguments, "--device", "cpu"]):
        raise RuntimeError(f"predict failed with {arguments}")
    return peak_megabytes()


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=int, nargs="*", default=[2000, 20_000])
    parser.add_argument("--classes", type=int, default=1000)
    given, random = parser.parse_args(), np.random.default_rng(0)
    print(f"{platform.platform()}, Python {platform.python_version()}\n")
    print("| pictures | text, MB | `--json`, MB | `--csv`, MB |\n|---|---|---|---|")
    for count in given.pictures:
        with tempfile.TemporaryDirectory() as folder:
            run, pictures = Path(folder, "run"), Path(folder, "pictures")
            in_new_process(write_run, run, given.classes)
            pictures.mkdir()
            for index in range(count):
                pixels = random.integers(256, size=(28, 28), dtype=np.uint8)
                Image.fromarray(pixels).save(pictures / f"{index}.png")
            forms = [], ["--json"], ["--csv", f"{folder}/labels.csv"]
            peaks = [in_new_process(measure, [str(run), str(pictures), *form]) for form in forms]
        print(f"| {count:,} | {' | '.join(f'{peak:.0f}' for peak in peaks)} |", flush=True)


if __name__ == "__main__":
    main()
