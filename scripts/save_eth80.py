"""Saves ETH-80 at 32×32 as eth80.npz, with each object as a group, and as eth80-ungrouped.npz."""

import argparse
import string
from pathlib import Path

import numpy as np
from PIL import Image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the unpacked eth80-cropped-close128.tgz")
    folder = parser.parse_args().folder
    paths = sorted(folder.glob("*/*-???-???.png"))  # The masks lie deeper, in OBJECT/maps/.
    if not paths:
        parser.error(f"{folder} holds no pictures such as apple1/apple1-000-000.png")
    images = np.stack([Image.open(path).convert("RGB").resize((32, 32)) for path in paths])
    groups = [path.parent.name for path in paths]
    labels = [name.rstrip(string.digits) for name in groups]
    np.savez("eth80.npz", images=images, labels=labels, groups=groups)
    np.savez("eth80-ungrouped.npz", images=images, labels=labels)
    print(f"{len(paths):,} pictures of {len(set(groups))} objects in {len(set(labels))} classes")


if __name__ == "__main__":
    main()
