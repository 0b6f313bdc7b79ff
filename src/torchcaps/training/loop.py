"""The epochs of a training."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, NoReturn

import numpy as np
import torch

from torchcaps.data import Data
from torchcaps.devices import to_device
from torchcaps.errors import TorchcapsError
from torchcaps.messages import NOUNS, notice, warn
from torchcaps.models.base import evaluating
from torchcaps.progress import ProgressBar
from torchcaps.training import health
from torchcaps.training.batches import Batches
from torchcaps.training.callbacks import Callback, Epoch
from torchcaps.training.checkpointer import Checkpointer, TrainState
from torchcaps.training.interruption import deferred_signals
from torchcaps.training.learner import Learner
from torchcaps.training.optimization import learning_rate
from torchcaps.training.validation import (
    ValidationResult,
    effective_count,
    epochs_without_progress,
    headline,
    kept_epoch,
    validate,
)

# Batch norm is measured on an eighth of an epoch's images within these limits, and at the run's
# end on as many as they allow.
_FEWEST_MEASURED, _MOST_MEASURED = 64, 2048
_TIME_BETWEEN_READS = 0.005  # As a share of a timed run.


def steps_between_reads(device: torch.device) -> int:
    """Reading a loss makes the host wait for an accelerator, so there it is seldom read."""
    return 1 if device.type == "cpu" else 50


class Loop:
    """Takes a learner through the rest of its epochs."""

    def __init__(
        self,
        learner: Learner,
        data: Data,
        batches: Batches,
        checkpointer: Checkpointer,
        state: TrainState,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self._learner, self._data, self._batches, self._checkpointer = (
            learner,
            data,
            batches,
            checkpointer,
        )
        self._recipe, self._processes = learner.recipe, learner.processes
        self._steps = (self._recipe.epochs or 0) * batches.steps_per_epoch  # 0 in a timed run.
        self._callbacks, self._count = callbacks, effective_count(data.validation)
        self.state = state

    @property
    def kept_epoch(self) -> int | None:
        keep, corrected = self._recipe.keep, self._recipe.small_sample_correction
        return kept_epoch(self.state.metrics, keep, self._count, corrected=corrected)

    @property
    def _epoch(self) -> int:
        return len(self.state.metrics) + 1

    def _done(self) -> float:
        """The share of the run that is done."""
        return self.state.step / self._steps if self._steps else self.state.spent

    def run(self, progress: bool, finish: Callable[[], None]) -> None:
        """Trains, then calls `finish`. On Ctrl-C or SIGTERM, saves and passes the signal on."""
        size, shown = self._batches.images_per_epoch, progress and self._processes.is_rank_zero
        epochs, unit = self._recipe.epochs, f"{NOUNS[self._learner.model.config.dims]}s"
        done = (self._epoch - 1) * size + self.state.images
        self._checkpointer.save_metrics(self.state)
        with (
            deferred_signals() as signalled,
            ProgressBar("Training", (epochs or 0) * size, done=done, shown=shown, unit=unit) as bar,
        ):
            ended = self._done() >= 1 and not self.state.images
            while not ended:
                bar.title = f"Epoch {self._epoch}" + (f"/{epochs}" if epochs else "")
                self._clock = time.perf_counter()
                if not self._train_epoch(bar, signalled):
                    break
                ended = self._end_epoch(bar)
            else:
                finish()
                return
        raise KeyboardInterrupt  # The signal's own handler returned, or another process got it.

    def _train_epoch(self, bar: ProgressBar, signalled: Callable[[], bool]) -> bool:
        """Takes the epoch's remaining steps, and says whether to go on."""
        state, steps = self.state, self._batches.steps_per_epoch
        if state.step == self._epoch * steps or self._done() >= 1:
            return True  # It was saved between the last step and validation.
        every = self._read_interval()
        sums = torch.zeros(2, device=self._processes.device)
        for batch in self._batches.rest_of_epoch(state.step, self._done):
            started = time.perf_counter()
            rate = learning_rate(self._recipe, state.step, steps, state.spent)
            sums += self._learner.step(batch, state.step, rate, self._done())
            if state.step == 0 and self._recipe.minutes:  # It may have compiled kernels.
                self._clock = started = time.perf_counter()
            state.step += 1
            state.images += batch.total
            stop = due = False
            if state.step % every == 0 or state.step % steps == 0:
                stop, due = self._read(sums, signalled())
                every = self._read_interval()
            state.step_seconds += time.perf_counter() - started
            bar.advance(batch.total, share=state.spent)
            if stop or (due and state.step % steps):
                self._check_weights()
                self._count_time()
                self._checkpointer.save(state)
            if stop:
                return False
            if self._done() >= 1:
                break
        return True

    def _read_interval(self) -> int:
        """A timed run's schedule moves only at a read, so its pace so far limits their distance."""
        most, step, spent = (
            steps_between_reads(self._processes.device),
            self.state.step,
            self.state.spent,
        )
        if not self._recipe.minutes:
            return most
        paced = int(_TIME_BETWEEN_READS * step / spent) if spent else 1
        return max(1, min(most, paced, step // 8))  # The first few steps say little of the pace.

    def _read(self, sums: torch.Tensor, signalled: bool) -> tuple[bool, bool]:
        """Empties the sums into the position. All processes agree on time, stopping and saving."""
        own = torch.tensor([float(signalled), float(self._checkpointer.is_due()), self._spent()])
        totals = self._processes.all_reduce(torch.cat([sums, to_device(own, sums.device)]))
        loss, right, stop, due, self.state.spent = totals.tolist()
        sums.zero_()
        if not math.isfinite(loss):
            self._diverged()
        self.state.loss += loss
        self.state.right += right
        return bool(stop), bool(due)

    def _spent(self) -> float:
        """The share of a timed run's minutes that has passed on the first process's clock."""
        if not (self._recipe.minutes and self._processes.is_rank_zero):
            return 0.0
        earlier = sum(line["seconds"] for line in self.state.metrics) + self.state.seconds
        return min(1.0, (earlier + time.perf_counter() - self._clock) / (60 * self._recipe.minutes))

    def _end_epoch(self, bar: ProgressBar) -> bool:
        """Validates and saves, and says whether the training is over."""
        self._check_weights()
        self._measure_statistics()
        validation = validate(self._learner, self._data)
        if not validation.finite:
            self._diverged()
        self._count_time()
        epoch, ended = self._epoch, self.state
        line = self._line(validation)
        self.state = TrainState(step=ended.step, spent=ended.spent, metrics=[*ended.metrics, line])
        parts = f"loss {line['train_loss']:.4f}", headline(line), bar.pace()
        bar.say(f"{bar.title}: {', '.join(filter(None, parts))}")
        # Before the checkpoint, so that no interruption can make a callback miss an epoch.
        last = self._processes.on_rank_zero(self._stops_early) or self._done() >= 1
        due = self._processes.on_rank_zero(lambda: self._checkpointer.is_due(epoch_ended=True))
        if self.kept_epoch == epoch:
            self._checkpointer.keep(epoch, copy=not (last or due))
        if last:
            self._checkpointer.save_weights()
        elif due:
            self._checkpointer.save(self.state)
        line |= _timing(ended, ended.seconds + time.perf_counter() - self._clock)
        self._checkpointer.save_metrics(self.state)
        if last and self._processes.is_rank_zero:  # Until then, it may be slow to start or recover.
            self._warn(validation, line)
        return last

    def _measure_statistics(self) -> None:
        """On the first batches of the epoch that has ended, which a resumed run draws alike."""
        share = max(self.state.images // 8, _FEWEST_MEASURED)
        images = _MOST_MEASURED if self._done() >= 1 else min(share, _MOST_MEASURED)
        count = min(math.ceil(images / self._recipe.batch_size), self.state.step)
        first = (self._epoch - 1) * self._batches.steps_per_epoch
        batches = self._batches.rest_of_epoch(first, self._done)
        self._learner.measure_statistics(islice(batches, count))

    def _stops_early(self) -> bool:
        """Calls the callbacks, and says whether one of them, or the patience, ends the run."""
        answers = []
        for callback in self._callbacks:
            history = tuple(map(dict, self.state.metrics))
            epoch = Epoch(
                number=len(history),
                metrics=history[-1],
                history=history,
                model=self._learner.result,
                path=self._checkpointer.folder,
            )
            with evaluating(epoch.model), torch.enable_grad():
                answers.append(callback(epoch))
            epoch.model.zero_grad()
        patience, corrected = self._recipe.patience, self._recipe.small_sample_correction
        if (
            patience
            and epochs_without_progress(self.state.metrics, corrected=corrected) >= patience
            and self._done() < 1
        ):
            notice("Stopping early: validation has not improved for %d epochs.", patience)
            return True
        return any(isinstance(each, bool | np.bool_) and each for each in answers)

    def _line(self, validation: ValidationResult) -> dict[str, Any]:
        state, steps = self.state, self._batches.steps_per_epoch
        return {
            "epoch": self._epoch,
            "step": state.step,
            "train_loss": state.loss / state.images,
            "train_accuracy": state.right / state.images,
            "train_count": state.images,
            **validation.figures,
            "collapsed": validation.collapse is not None,
            "learning_rate": learning_rate(self._recipe, state.step - 1, steps, state.spent),
            "world_size": self._processes.world_size,
            **_timing(state, state.seconds),
        }

    def _count_time(self) -> None:
        now = time.perf_counter()
        self.state.seconds += now - self._clock
        self._clock = now

    def _check_weights(self) -> None:
        if not self._processes.on_rank_zero(self._learner.is_finite):
            self._diverged()

    def _diverged(self) -> NoReturn:
        self._checkpointer.save_weights()
        precision = self._learner.precision
        raise TorchcapsError(
            health.divergence(self._recipe, precision, self._epoch, self.kept_epoch)
        )

    def _warn(self, validation: ValidationResult, line: Mapping[str, Any]) -> None:
        if validation.collapse:
            problem = f"training has collapsed in epoch {line['epoch']}: {validation.collapse}"
        elif validation.at_chance:
            problem = "training ended no better than chance on the validation images"
        else:
            return
        warn(f"{problem} (loss {line['train_loss']:.3f}). {health.advice(self._recipe)}")


def _timing(state: TrainState, seconds: float) -> dict[str, float]:
    return {
        "seconds": seconds,
        "step_seconds": state.step_seconds,
        "images_per_second": state.images / seconds,
    }
