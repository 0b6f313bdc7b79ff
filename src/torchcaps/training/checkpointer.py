"""What a training writes to its folder, and when."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from torchcaps import files
from torchcaps.checkpoint import Run, layout
from torchcaps.checkpoint.digests import Digests, write_digests
from torchcaps.checkpoint.folder import (
    adopt_staged,
    discard_staged,
    holds_run,
    holds_staged,
    remove,
    staging,
)
from torchcaps.checkpoint.record import record_text
from torchcaps.errors import TorchcapsError
from torchcaps.models import Classifier
from torchcaps.settings import prefixed
from torchcaps.training.learner import Learner

# The end of an epoch is saved early if that takes at most this share of the time.
_CHEAP = 0.01


@dataclass
class TrainState:
    """How far a training has come. The sums are over the epoch so far."""

    step: int = 0
    spent: float = 0.0  # The share of a timed run's minutes, as all processes last agreed on it.
    metrics: list[dict[str, Any]] = field(default_factory=list)
    images: int = 0
    loss: float = 0.0
    right: float = 0.0
    seconds: float = 0.0
    step_seconds: float = 0.0


class Checkpointer:
    """Writes checkpoints. Every process has one, and only the first process's writes.

    The kept weights are written before the state that refers to them. A training that is killed
    between the two repeats some steps, and writes the same weights again.
    """

    def __init__(
        self, folder: Path, learner: Learner, interval: float, previous: Run | None
    ) -> None:
        """A run that replaces another is staged beside it, until it has weights of its own."""
        self.folder, self._learner, self._interval = folder, learner, interval
        self._on_rank_zero, self._resumes = learner.processes.on_rank_zero, previous is not None
        staged = (
            previous.path != folder if previous else self._on_rank_zero(lambda: holds_run(folder))
        )
        self._folder = staging(folder) if staged else folder
        self._unwritten: tuple[dict[str, Tensor], int] | None = None
        self._saved_at, self._cost = time.monotonic(), 0.0

    def begin(self, training: dict[str, Any], digests: Digests) -> TrainState:
        """Restores a resumed run's last checkpoint, and writes the record in today's format."""

        def write() -> None:
            if not self._resumes:
                discard_staged(self.folder)
            with files.writing(self._folder):
                self._folder.mkdir(exist_ok=True)
            text = record_text(self._learner.model, training)
            files.write_text(self._folder / layout.RECORD, text)

        state = self._restore() if self._resumes else TrainState()
        self._on_rank_zero(write)
        self._write(lambda: write_digests(self._folder, digests))
        return state

    def _restore(self) -> TrainState:
        path = self._folder / layout.STATE
        try:
            saved = self._on_rank_zero(self._read_state)
            if saved is None:
                return TrainState()
            tensors, notes = saved
            self._learner.restore(tensors, path)
            if notes["scaler"]:
                self._learner.scaler.load_state_dict(notes["scaler"])
            return TrainState(**notes["position"])
        except (KeyError, TypeError) as error:
            raise TorchcapsError(f"{path} is not the state of a training") from error

    def _read_state(self) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        if not (self._folder / layout.STATE).exists():
            return None
        with prefixed("cannot resume"):
            tensors, notes = layout.read_tensors(self._folder / layout.STATE)
            if isinstance(state := notes.get("position"), dict) and state.get("metrics"):
                layout.read_tensors(self._folder / layout.WEIGHTS)  # No later epoch may replace it.
        return tensors, notes

    def is_due(self, *, epoch_ended: bool = False) -> bool:
        wait = min(self._interval, self._cost / _CHEAP) if epoch_ended else self._interval
        return self._learner.processes.is_rank_zero and time.monotonic() - self._saved_at >= wait

    def keep(self, epoch: int, *, copy: bool) -> None:
        """Makes the present weights the run's. They need a copy unless they are saved at once."""
        self._unwritten = None
        if self._learner.processes.is_rank_zero:
            weights = self._learner.result.state_dict().items()
            self._unwritten = {name: t.to("cpu", copy=copy) for name, t in weights}, epoch

    def _write(self, work: Callable[[], None]) -> None:
        try:
            self._on_rank_zero(work)
        except TorchcapsError as error:
            raise TorchcapsError(
                f"{error}. The last checkpoint is intact: mend this, then add --resume."
            ) from error

    def save_weights(self) -> None:
        self._write(self._write_weights)

    def _write_weights(self) -> None:
        if self._unwritten is not None:
            weights, epoch = self._unwritten
            layout.write_tensors(self._folder / layout.WEIGHTS, weights, {"epoch": epoch})
            self._unwritten = None

    def save(self, state: TrainState) -> None:
        """Writes all that is needed to go on from here."""
        started = time.monotonic()
        self.save_weights()
        notes = {"position": asdict(state), "scaler": self._learner.scaler.state_dict()}
        path = self._folder / layout.STATE
        self._write(lambda: layout.write_tensors(path, self._learner.tensors(), notes))
        if state.metrics:
            self._adopt()
        self._saved_at = time.monotonic()
        # The first epoch is saved whatever it costs, so that there is a model to load.
        self._cost = self._saved_at - started if state.metrics else 0.0

    def save_metrics(self, state: TrainState) -> None:
        text = "".join(json.dumps(line) + "\n" for line in state.metrics)
        self._write(lambda: files.write_text(self._folder / layout.METRICS, text))

    def finish(self, training: dict[str, Any], fit_threshold: Callable[[Classifier], bool]) -> None:
        """Marks the run finished. `fit_threshold` says whether it changed the kept model."""

        def write() -> None:
            model, path = self._learner.result, self._folder / layout.WEIGHTS
            weights, notes = layout.read_tensors(path)
            model.load_state_dict(weights)
            del weights  # They map the file, which Windows would then not replace.
            if fit_threshold(model):
                layout.write_tensors(path, model.state_dict(), notes)
            files.write_text(self._folder / layout.RECORD, record_text(model, training))

        self._write(write)
        self._write(lambda: remove(self._folder, layout.STATE))
        self._adopt()

    def _adopt(self) -> None:
        if self._folder != self.folder:
            self._write(lambda: adopt_staged(self.folder))
            self._folder = self.folder

    def close(self) -> None:
        """Leaves no trace of a staged run that has nothing to resume from."""
        if self._learner.processes.is_rank_zero and not holds_staged(self.folder):
            discard_staged(self.folder)
