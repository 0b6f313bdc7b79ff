"""A frozen encoder's features, computed once for each image and kept in the cache."""

import hashlib
import math
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import torchcaps
from torchcaps.data import Data, Split
from torchcaps.data.spool import Spool, cache_limit, mark_used, prune, writing_cache
from torchcaps.errors import TorchcapsError
from torchcaps.inference.precision import computing_in
from torchcaps.inference.scoring import capped_batch_size
from torchcaps.models import Classifier
from torchcaps.models.base import evaluating, probe_images
from torchcaps.models.registry import model_entry
from torchcaps.progress import ProgressBar
from torchcaps.training.distributed import Processes
from torchcaps.training.finetuning import weights_fingerprint

_BATCH = 16
_QUERY = "SELECT value FROM features WHERE image = ?"
_PAGE = 4096  # SQLite's, which is the most that it wastes on a row.


def with_features(
    data: Data, model: Classifier, precision: str, processes: Processes, *, progress: bool
) -> Data:
    """The data with features in place of its training and validation images."""

    def encoded(split: Split | None) -> Split | None:
        if split is None:
            return None
        shown, mine = progress and processes.is_rank_zero, processes.share(len(split))
        if processes.world_size > 1 and mine.stop > mine.start:  # The others fill in the rest.
            features_of(split.subset(mine), model, precision, progress=shown)
        return features_of(split, model, precision, progress=shown)

    return replace(data, train=encoded(data.train), validation=encoded(data.validation))


def features_of(split: Split, model: Classifier, precision: str, *, progress: bool) -> Split:
    """Another seed, fold or head finds them in the cache, and so does a resumed run."""
    device = next(model.parameters()).device

    def encode(images: torch.Tensor) -> np.ndarray:
        with evaluating(model), computing_in(precision, device):
            return model.forward_features(images.to(device)).float().cpu().contiguous().numpy()

    probe, (tensors, settings) = encode(probe_images(model)[:1]), model.feature_sources()
    shape = probe.shape[1:]
    key = weights_fingerprint(tensors), (settings, shape, precision, torchcaps.__version__)
    name = hashlib.sha256(ascii(key).encode())
    if is_own := not model_entry(model.name).built_in:  # Its code may change under the same name.
        name.update(probe.tobytes())
    with writing_cache("features") as folder:
        path = folder / f"{name.hexdigest()[:20]}.sqlite"
        try:
            with ProgressBar("Encoding", len(split), shown=progress) as bar:
                batches = split.batches(capped_batch_size(model, _BATCH))
                features = _gathered(batches, encode, shape, path, bar, verify=is_own)
        except sqlite3.Error as error:
            raise TorchcapsError(
                f"cannot use the cache {path}: {error}. Delete it, or set TORCHCAPS_CACHE."
            ) from error
        mark_used(path)
        prune(folder.glob("*.sqlite"), keep=[path])
    return split.with_inputs(shape, features.__getitem__)


def _gathered(
    batches: Iterable[tuple[torch.Tensor, object]],
    encode: Callable[[torch.Tensor], np.ndarray],
    shape: tuple[int, ...],
    path: Path,
    bar: ProgressBar,
    verify: bool,
) -> Spool:
    features = Spool()
    capacity = int(cache_limit() / (4 * math.prod(shape) + _PAGE))
    with closing(sqlite3.connect(path, timeout=600)) as cache:
        cache.execute("CREATE TABLE IF NOT EXISTS features (image BLOB PRIMARY KEY, value BLOB)")
        for number, (images, _) in enumerate(batches):
            keys = [hashlib.sha256(image).digest() for image in images.numpy()]
            if verify and number == 0:
                _drop_if_stale(cache, keys[0], encode(images[:1]))
            rows = [cache.execute(_QUERY, [key]).fetchone() for key in keys]
            if missing := [index for index, row in enumerate(rows) if row is None]:
                for index, value in zip(missing, encode(images[missing]), strict=True):
                    rows[index] = (value.tobytes(),)
                _store(cache, [(keys[index], rows[index][0]) for index in missing], capacity)
            values = np.frombuffer(b"".join(row[0] for row in rows), np.float32)
            features.extend(values.reshape(-1, *shape))
            bar.advance(len(images))
    return features


def _drop_if_stale(cache: sqlite3.Connection, key: bytes, fresh: np.ndarray) -> None:
    """An edit may show on real inputs and not on the noise that names the cache."""
    if row := cache.execute(_QUERY, [key]).fetchone():
        error = np.linalg.norm(np.frombuffer(row[0], np.float32) - fresh.ravel())
        if not error <= 0.01 * np.linalg.norm(fresh):  # Half precision varies with the batch.
            with cache:
                cache.execute("DELETE FROM features")


def _store(cache: sqlite3.Connection, rows: list[tuple[bytes, bytes]], capacity: int) -> None:
    """The oldest rows make room. Training goes on if another process has pruned the file."""
    oldest = "DELETE FROM features WHERE rowid <= (SELECT max(rowid) FROM features) - ?"
    with suppress(sqlite3.OperationalError), cache:
        cache.execute(oldest, [capacity - len(rows)])
        cache.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", rows[:capacity])
