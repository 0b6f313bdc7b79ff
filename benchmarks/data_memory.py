"""Measure resident memory while loading a set and reading one shuffled epoch of it.

Each size runs in a process of its own, on random 28×28 images in an IDX file, with an empty
cache. Memory is the peak resident size, less what the imports and a first tiny load took.
"""

import argparse
import multiprocessing
import os
import platform
import resource
import struct
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

MNIST_IMAGES = 60_000


def write_set(folder: Path, times: int) -> None:
    count, random = times * MNIST_IMAGES, np.random.default_rng(0)
    with (folder / "train-images-idx3-ubyte").open("wb") as file:
        file.write(struct.pack(">4I", 0x803, count, 28, 28))
        for _ in range(count // 1000):
            file.write(random.bytes(1000 * 28 * 28))
    labels = random.integers(10, size=count, dtype=np.uint8).tobytes()
    (folder / "train-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, count) + labels)


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def measure(folder: Path) -> tuple[float, float, float, float]:
    import torch

    from torchcaps.data import load_data

    os.environ["TORCHCAPS_CACHE"] = str(folder / ".cache")
    torch.set_num_threads(1)
    load_data((np.zeros((2, 28, 28)), [0, 1])).train.images(torch.randperm(2))
    before, start = peak_megabytes(), time.process_time()

    data = load_data(folder).with_validation(0.1, seed=0, limit=5000)
    data.fingerprint()
    loaded, load_seconds = peak_megabytes() - before, time.process_time() - start

    batches = torch.randperm(len(data.train)).split(128)
    start = time.process_time()
    for rows in batches:
        data.train.images(rows)
    batch_ms = 1000 * (time.process_time() - start) / len(batches)
    return loaded, peak_megabytes() - before, load_seconds, batch_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=int, nargs="*", default=[1, 10, 20], help="sizes, in MNISTs")
    sizes = parser.parse_args().times
    print(f"{platform.platform()}, Python {platform.python_version()}, NumPy {np.__version__}\n")
    print("| images | pixels, MB | after loading, MB | after an epoch, MB | CPU s | CPU ms/128 |")
    print("|---|---|---|---|---|---|")
    for times in sizes:
        with tempfile.TemporaryDirectory() as folder:
            write_set(Path(folder), times)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                loaded, after, seconds, batch_ms = pool.apply(measure, (Path(folder),))
        count = times * MNIST_IMAGES
        print(
            f"| {count:,} | {count * 784 / 1e6:.0f} | {loaded:.0f} | {after:.0f} "
            f"| {seconds:.1f} | {batch_ms:.2f} |"
        )


if __name__ == "__main__":
    main()
