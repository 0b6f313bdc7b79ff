"""Write the `mnist-sample` that ships in the package, from a folder of MNIST's IDX files."""

import argparse
import gzip
import struct
from pathlib import Path

import numpy as np

from torchcaps.data import load_data
from torchcaps.data.sources.builtin import SAMPLE_FOLDER


def write_idx(path: Path, array: np.ndarray) -> None:
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes(), mtime=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, help="the folder with all four files of MNIST")
    parser.add_argument("--out", type=Path, default=SAMPLE_FOLDER)
    arguments = parser.parse_args()

    data = load_data(arguments.mnist)
    arguments.out.mkdir(parents=True, exist_ok=True)
    for prefix, split, each in (("train", data.train, 400), ("t10k", data.test, 100)):
        labels = split.labels.numpy()
        rows = np.sort(np.concatenate([np.flatnonzero(labels == d)[:each] for d in range(10)]))
        images = (split.images(rows)[:, 0] * 255).round().numpy()
        write_idx(arguments.out / f"{prefix}-images-idx3-ubyte.gz", images)
        write_idx(arguments.out / f"{prefix}-labels-idx1-ubyte.gz", labels[rows])


if __name__ == "__main__":
    main()
