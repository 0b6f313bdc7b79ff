"""A run, together with the images that it is analysed on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcaps import files
from torchcaps.analysis.inference import Progress, array, batches, evaluating, for_model
from torchcaps.checkpoint import Run, load, read_run
from torchcaps.data import Split, load_data
from torchcaps.errors import TorchcapsError
from torchcaps.models import Classifier


@dataclass(frozen=True, kw_only=True)
class Subject:
    """A model and a split. Classes are numbered as in the report's main run, whichever this is."""

    run: Run
    model: Classifier
    split: Split
    source: str
    includes_training: bool
    columns: np.ndarray  # This model's index of each of the main run's classes.

    @property
    def name(self) -> str:
        return self.run.path.resolve().name

    def present(self, rows: np.ndarray) -> np.ndarray:
        """The labels of these images as bool [B, J]."""
        labels = self.split.labels.numpy()[rows]
        return labels if labels.ndim == 2 else labels[:, None] == np.arange(len(self.columns))

    def own_labels(self, rows: np.ndarray) -> Tensor:
        """The labels of these images with the classes numbered as in this model."""
        labels = self.split.labels.numpy()[rows]
        own = labels[:, self.columns.argsort()] if labels.ndim == 2 else self.columns[labels]
        return torch.from_numpy(own)

    def scores(self, rows: np.ndarray, progress: Progress) -> np.ndarray:
        """The scores [B, J] of these images, which are read a batch at a time."""
        parts = []
        with evaluating(self.model):
            for part in batches(self.model, len(rows)):
                images = for_model(self.model, self.split.images(rows[part]))
                parts.append(array(self.model(images).scores))
                if progress:
                    progress(len(images))
        return np.concatenate(parts)[:, self.columns]


def open_subject(
    folder: files.PathLike,
    source: Any,
    device: str | torch.device,
    reading: Mapping[str, Any],
    *,
    like: Subject | None = None,
) -> Subject:
    """Loads a run and its data; with `like`, the same images in this run's own preprocessing."""
    run = read_run(folder)
    main = run if like is None else like.run
    if differing := sorted(set(run.class_names) ^ set(main.class_names)):
        raise TorchcapsError(
            f"{run.path} cannot be compared with {main.path}: only one of them has the class "
            f"{differing[0]!r}"
        )
    if run.multi_label != main.multi_label:
        raise TorchcapsError(
            f"{run.path} cannot be compared with {main.path}: only one of them is multi-label"
        )
    model = load(folder, device=device)
    if like is not None and run.preprocessing == main.preprocessing:
        split, includes_training, name = like.split, like.includes_training, like.source
    else:
        data = load_data(
            source,
            class_names=main.class_names,
            preprocessing=run.preprocessing,
            multi_label=main.multi_label,
            **reading,
        )
        (split, includes_training), name = data.for_evaluation(), data.source
    return Subject(
        run=run,
        model=model,
        split=split,
        source=name,
        includes_training=includes_training,
        columns=np.array([run.class_names.index(name) for name in main.class_names]),
    )
