"""A run, together with the images that it is analysed on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from torchcaps import files
from torchcaps.analysis.inference import Progress, array, batches
from torchcaps.checkpoint import Run, load, read_run
from torchcaps.data import Split
from torchcaps.errors import TorchcapsError
from torchcaps.inference.cases import open_cases
from torchcaps.inference.familiarity import familiarity
from torchcaps.inference.scoring import finite, forward_batches
from torchcaps.inference.unseen import Cases, SplitName
from torchcaps.models import Classifier


@dataclass(frozen=True, kw_only=True, eq=False)
class Answers:
    """A model's scores [B, J] and familiarity [B], and whether that is a measure of its own."""

    scores: np.ndarray
    familiarity: np.ndarray
    has_own_familiarity: bool


@dataclass(frozen=True, kw_only=True)
class Subject:
    """A model and its cases. The methods number the classes as the report's main run does."""

    run: Run
    model: Classifier
    cases: Cases
    columns: np.ndarray  # This model's index of each of the main run's classes.

    @property
    def name(self) -> str:
        return self.run.path.resolve().name

    @property
    def split(self) -> Split:
        return self.cases.split

    def keeping(self, kept: np.ndarray) -> "Subject":
        return replace(self, cases=replace(self.cases, kept=kept))

    def present(self, rows: np.ndarray | slice) -> np.ndarray:
        """The labels of these images as bool [B, J]."""
        present = self.split.task.present(self.split.labels[rows], len(self.columns))
        return present.numpy()[:, self.columns]

    def answers(self, rows: np.ndarray, progress: Progress = None) -> Answers:
        """The answers to these images, which are read a batch at a time."""
        parts = ((self.split.images(rows[part]), None) for part in batches(self.model, len(rows)))
        scores, familiar = [], []
        for out, images, _ in forward_batches(self.model, parts):
            scores.append(array(finite(out.scores)))
            familiar.append(array(familiarity(out)))
            if progress:
                progress(len(images))
        found, values = np.concatenate(scores)[:, self.columns], np.concatenate(familiar)
        # A model's own measure is 0 until it is fitted, at the end of training.
        is_own = out.familiarity is not None and bool(values.any())
        return Answers(
            scores=found,
            familiarity=values if is_own else found.max(axis=1),
            has_own_familiarity=is_own,
        )


def open_subject(
    folder: files.PathLike,
    source: Any,
    options: Mapping[str, Any],
    split: SplitName | None,
    device: str | torch.device,
) -> Subject:
    """Loads a run, and its data as `evaluate` does."""
    run, model = read_run(folder), load(folder, device=device)
    cases = open_cases(folder, source, options, split)
    return Subject(run=run, model=model, cases=cases, columns=np.arange(len(run.class_names)))


def open_compared(
    folder: files.PathLike, main: Subject, split: SplitName | None, device: str | torch.device
) -> tuple[Subject, Subject]:
    """The main run and another, each in its own preprocessing, on the cases that suit both."""
    run = read_run(folder)
    refusal = f"{run.path} cannot be compared with {main.run.path}"
    if differing := sorted(set(run.class_names) ^ set(main.run.class_names)):
        raise TorchcapsError(f"{refusal}: only one of them has the class {differing[0]!r}")
    if run.multi_label != main.run.multi_label:
        raise TorchcapsError(f"{refusal}: only one of them is multi-label")
    if run.preprocessing.dims != main.run.preprocessing.dims:
        raise TorchcapsError(f"{refusal}: their inputs have different numbers of axes")
    other = Subject(
        run=run,
        model=load(folder, device=device),
        cases=open_cases(folder, main.cases.source, main.cases.options, split),
        columns=np.array([run.class_names.index(name) for name in main.run.class_names]),
    )
    ours, theirs = (each.keeping(np.ones_like(each.cases.kept)) for each in (main, other))
    if not np.array_equal(theirs.present(slice(None)), ours.present(slice(None))) or any(
        theirs.split.name(row) != ours.split.name(row) for row in range(len(ours.split))
    ):
        raise TorchcapsError(
            f"{refusal}: by its own options it reads other cases or labels from "
            f"{main.cases.data.source}. Give the flags that both should use, such as "
            "--label-column; runs of a comparison must be of the same fold"
        )
    both = main.cases.kept & other.cases.kept
    return main.keeping(both), other.keeping(both)
