"""Which format a path holds."""

from pathlib import Path

from torchcaps.data.listing import entries
from torchcaps.data.parts import Hints, Parts
from torchcaps.data.readers import idx
from torchcaps.errors import TorchcapsError


def read(path: Path, hints: Hints) -> Parts:
    """The splits of a file or a folder."""
    if path.is_dir() and (files := [file for file in entries(path)[1] if idx.is_idx(file)]):
        return idx.read_folder(files, hints)
    raise TorchcapsError(f"{path} holds no IDX files")
