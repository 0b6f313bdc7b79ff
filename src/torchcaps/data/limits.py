"""Sizes past which a file is refused, checked on its header before anything is allocated."""

import math
from collections.abc import Sequence

from torchcaps.errors import TorchcapsError
from torchcaps.messages import NOUNS

MAX_VALUES = {1: 50_000_000, 2: 150_000_000, 3: 300_000_000}  # of one input, by its axes
MAX_INPUT_VALUES = 2**26  # of a signal or a volume as a model gets it
MAX_IMAGES = 100_000_000
MAX_STREAMED_BYTES = 256 * 2**30
MAX_LOADED_BYTES = 4 * 2**30  # for what has to be in memory at once
MAX_CLASSES = 100_000
MAX_LINE_CHARACTERS = 64 * 2**20
DEFLATE_RATIO = 1032  # no gzip or zip stream unpacks to more than this many times its size


def check_values(where: object, shape: Sequence[int], dims: int, limit: int = 0) -> None:
    """Refuse one signal, image or volume of the declared shape if it is empty or too large."""
    unit, most = ("samples", "pixels", "voxels")[dims - 1], limit or MAX_VALUES[dims]
    what = f"{where}: the {NOUNS[dims]} of size {'×'.join(map(str, shape))}"
    if min(shape, default=0) < 1:
        raise TorchcapsError(f"{what} has no {unit}")
    if math.prod(map(int, shape)) > most:
        raise TorchcapsError(f"{what} is over the limit of {most:,} {unit}")


def check_array(
    where: object, shape: Sequence[int], itemsize: int, *, streamed: bool, dims: int = 2
) -> int:
    """Return the bytes of a declared array with one row for each image, if within the limits."""
    if not shape or min(shape) < 1:
        raise TorchcapsError(f"{where}: an array of shape {tuple(shape)} holds no images or labels")
    if shape[0] > MAX_IMAGES:
        raise TorchcapsError(f"{where} declares {shape[0]:,} rows; the limit is {MAX_IMAGES:,}")
    check_values(where, shape[1:] or (1,), dims)
    size = math.prod(shape) * itemsize
    check_bytes(where, size, streamed=streamed)
    return size


def check_bytes(where: object, size: int, *, streamed: bool) -> None:
    """Refuse a declared size that is too large to stream, or to load whole."""
    limit = MAX_STREAMED_BYTES if streamed else MAX_LOADED_BYTES
    if size > limit:
        raise TorchcapsError(
            f"{where} declares {size / 2**30:,.1f} GiB; the limit is {limit / 2**30:g} GiB"
        )
