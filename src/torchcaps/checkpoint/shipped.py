"""The trained runs that are part of the package, named `architecture.tag`."""

import os
from pathlib import Path

from torchcaps.files import PathLike

_FOLDER = Path(__file__).with_name("weights")

# Each with the data that stands in for its own, so that no command needs a download.
SHIPPED = {"ar-capsnet-small.mnist": "mnist-sample", "efficient-capsnet.mnist": "mnist-sample"}


def is_shipped(run: PathLike) -> bool:
    """Whether this names a shipped run. A path that exists wins over a name."""
    return os.fspath(run) in SHIPPED and not os.path.lexists(run)


def run_folder(run: PathLike) -> Path:
    return _FOLDER / run if is_shipped(run) else Path(run)
