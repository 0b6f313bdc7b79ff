"""Tells NIfTI scans from their mirror images, on scans that were not trained on.

python experiments/mirrors.py hippocampus/images

A scan and its mirror image are one group, so both are on the same side of every split. This shows
that volumes are read, fitted and learned; it is no medical task.
"""

import argparse
import tempfile
from pathlib import Path

import nibabel
import numpy as np

from torchcaps.data import load_data
from torchcaps.training import evaluate, train


def write_pairs(scans: list[Path], folder: Path) -> None:
    """Write CLASS/SCAN/scan.nii, with left and right exchanged in the class `mirrored`."""
    for path in scans:
        scan = nibabel.as_closest_canonical(nibabel.load(path))
        values = scan.get_fdata(dtype=np.float32)
        for label, volume in (("original", values), ("mirrored", values[::-1])):
            (place := folder / label / path.name.partition(".")[0]).mkdir(parents=True)
            nibabel.save(nibabel.Nifti1Image(volume, scan.affine), place / "scan.nii")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path, help="a folder of .nii or .nii.gz files")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_pairs(sorted(given.scans.glob("[!.]*.nii*")), folder / "data")
        data = load_data(folder / "data", dims=3, group_folders=True)
        fold = data.folds(3, seed=given.seed)[0]
        run = train(None, fold, out=folder / "run", epochs=given.epochs, seed=given.seed)
        result = evaluate(run.path, fold)
    count = len(fold.test)
    print(f"{round(result['accuracy'] * count)} of {count} right, from {count // 2} held-out scans")


if __name__ == "__main__":
    main()
