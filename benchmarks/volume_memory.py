"""Measure the peak resident memory of `torchcaps train --dims 3` on random NPY volumes.

The training runs in a process of its own, for one epoch, with otherwise default settings.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=161, help="161 is the largest default size")
    parser.add_argument("--volumes", type=int, default=36)
    parser.add_argument("--model", default="capsule-head")
    given = parser.parse_args()
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for index in range(given.volumes):
            path = folder / "data" / str(index % 2) / f"{index}.npy"
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(path, random.integers(2000, size=(given.side,) * 3, dtype=np.int16))
        flags = f"--dims 3 --image-size {given.side} --model {given.model} --epochs 1 --device cpu"
        places = ["--data", str(folder / "data"), "--out", str(folder / "run")]
        command = [sys.executable, "-m", "torchcaps", "train", *flags.split(), *places]
        subprocess.run(command, check=True, env=os.environ | {"TORCHCAPS_CACHE": name})
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    gigabytes = peak * (1 if sys.platform == "darwin" else 1024) / 1e9
    print(f"{given.model} on {given.volumes} volumes of {given.side}³: {gigabytes:.2f} GB")


if __name__ == "__main__":
    main()
