"""Saves ETH-80 as three files.

eth80.npz is 32×32 with each object as a group, and eth80-ungrouped.npz the same without groups.
eth80-views.npz is 64×64 with each picture's angles.
"""

import argparse
import re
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
    images, larger = (
        np.stack([Image.open(path).convert("RGB").resize((side, side)) for path in paths])
        for side in (32, 64)
    )
    groups = [path.parent.name for path in paths]
    labels = [name.rstrip(string.digits) for name in groups]
    np.savez("eth80.npz", images=images, labels=labels, groups=groups)
    np.savez("eth80-ungrouped.npz", images=images, labels=labels)
    numbers = np.array([re.findall(r"\d+", path.stem) for path in paths], int).T
    views = dict(zip(("instance", "polar_angle", "azimuth"), numbers, strict=True))
    np.savez("eth80-views.npz", images=larger, labels=labels, **views)
    print(f"{len(paths):,} pictures of {len(set(groups))} objects in {len(set(labels))} classes")


if __name__ == "__main__":
    main()
