"""Times a whole `train --backbone` command beside one bare pass of the backbone.

    python benchmarks/backbone.py FOLDER [--backbone NAME]

The command starts with an empty cache. The bare pass takes the same training and validation
pictures in the same precision, and is timed without reading them or loading the backbone. Run
nothing else meanwhile.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import torch

from torchcaps import load
from torchcaps.data import load_data
from torchcaps.ops.precision import has_fast_bfloat16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--backbone", default="facebook/dinov2-small")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--backbone", given.backbone, "--data", given.data, "--out", f"{folder}/run"]
        environment = os.environ | {"TORCHCAPS_CACHE": f"{folder}/cache"}
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "torchcaps", "train", "--device", "cpu", *flags],
            env=environment,
            check=True,
        )
        whole, encoder = time.perf_counter() - start, load(f"{folder}/run").encoder
    data, bare = load_data(given.data), 0.0
    for split in filter(None, (data.train, data.validation)):
        for images, _ in split.batches(16):
            start = time.perf_counter()
            with torch.no_grad(), torch.autocast("cpu", enabled=has_fast_bfloat16("cpu")):
                encoder(images)
            bare += time.perf_counter() - start
    print(f"the command: {whole:.0f} s; the bare pass: {bare:.0f} s; ratio {whole / bare:.2f}")


if __name__ == "__main__":
    main()
