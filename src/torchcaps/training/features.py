"""A frozen encoder's features, computed once for each image and kept in the cache."""

import hashlib
import sqlite3
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from torchcaps.data import Data, Split
from torchcaps.data.spool import Spool, writing_cache
from torchcaps.errors import TorchcapsError
from torchcaps.inference.precision import computing_in
from torchcaps.progress import ProgressBar
from torchcaps.training.distributed import Processes
from torchcaps.training.finetuning import weights_fingerprint

_BATCH = 16


def with_features(
    data: Data, encoder: nn.Module, precision: str, processes: Processes, *, progress: bool
) -> Data:
    """The data with features in place of its training and validation images."""

    def encoded(split: Split | None) -> Split | None:
        if split is None:
            return None
        shown, mine = progress and processes.is_rank_zero, processes.share(len(split))
        if processes.world_size > 1 and mine.stop > mine.start:  # The others fill in the rest.
            features_of(split.subset(mine), encoder, precision, progress=shown)
        return features_of(split, encoder, precision, progress=shown)

    return replace(data, train=encoded(data.train), validation=encoded(data.validation))


def features_of(split: Split, encoder: nn.Module, precision: str, *, progress: bool) -> Split:
    """Another seed, fold or head finds them in the cache, and so does a resumed run."""
    device = next(encoder.parameters()).device

    def encode(images: torch.Tensor) -> np.ndarray:
        with torch.no_grad(), computing_in(precision, device):
            return encoder(images.to(device)).float().cpu().contiguous().numpy()

    shape = encode(split.images(slice(1))).shape[1:]
    settings = getattr(encoder, "size", None), shape, precision
    name = hashlib.sha256(ascii((weights_fingerprint(encoder.state_dict()), settings)).encode())
    with writing_cache("features") as folder:
        path = folder / f"{name.hexdigest()[:20]}.sqlite"
        try:
            with ProgressBar("Encoding", len(split), shown=progress) as bar:
                features = _gathered(split, encode, shape, path, bar)
        except sqlite3.Error as error:
            raise TorchcapsError(
                f"cannot use the cache {path}: {error}. Delete it, or set TORCHCAPS_CACHE."
            ) from error
    return split.with_inputs(shape, features.__getitem__)


def _gathered(
    split: Split,
    encode: Callable[[torch.Tensor], np.ndarray],
    shape: tuple[int, ...],
    path: Path,
    bar: ProgressBar,
) -> Spool:
    features = Spool()
    with closing(sqlite3.connect(path, timeout=600)) as cache:
        cache.execute("CREATE TABLE IF NOT EXISTS features (image BLOB PRIMARY KEY, value BLOB)")
        for images, _ in split.batches(_BATCH):
            keys = [hashlib.sha256(image).digest() for image in images.numpy()]
            query = "SELECT value FROM features WHERE image = ?"
            rows = [cache.execute(query, [key]).fetchone() for key in keys]
            if missing := [index for index, row in enumerate(rows) if row is None]:
                with cache:
                    for index, value in zip(missing, encode(images[missing]), strict=True):
                        rows[index] = (value.tobytes(),)
                        insert = "INSERT OR IGNORE INTO features VALUES (?, ?)"
                        cache.execute(insert, (keys[index], *rows[index]))
            values = np.frombuffer(b"".join(row[0] for row in rows), np.float32)
            features.extend(values.reshape(-1, *shape))
            bar.advance(len(images))
    return features
