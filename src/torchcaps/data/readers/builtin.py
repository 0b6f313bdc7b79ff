"""The data sets that have a name."""

from pathlib import Path

from torchcaps.data.parts import Hints, Parts
from torchcaps.data.readers import idx

NAMES = ("mnist-sample",)
SAMPLE_FOLDER = Path(__file__).parents[1] / "mnist_sample"


def read(name: str, hints: Hints) -> Parts:
    """The splits of a named data set."""
    return idx.read_folder(sorted(SAMPLE_FOLDER.glob("*.gz")), hints)
