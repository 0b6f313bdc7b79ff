"""The epochs of a training."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch

from torchcaps.data import Data
from torchcaps.data.messages import warn
from torchcaps.data.transfer import sent
from torchcaps.errors import TorchcapsError
from torchcaps.progress import ProgressBar
from torchcaps.training import health
from torchcaps.training.batches import Batches
from torchcaps.training.interruption import deferred_signals
from torchcaps.training.keeper import Keeper, Position
from torchcaps.training.learner import Learner
from torchcaps.training.optimization import learning_rate
from torchcaps.training.validation import Verdict, headline, judge, kept_epoch

# A fresh network's scores are all alike too; it has this many steps to change that.
_STEPS_BEFORE_COLLAPSE = 50


def steps_between_reads(device: torch.device) -> int:
    """Reading a loss makes the host wait for an accelerator, so there it is seldom read."""
    return 1 if device.type == "cpu" else 50


class Loop:
    """Takes a learner through the rest of its epochs."""

    def __init__(self, learner: Learner, data: Data, batches: Batches, keeper: Keeper) -> None:
        self._learner, self._data, self._batches, self._keeper = learner, data, batches, keeper
        self._recipe, self._processes = learner.recipe, learner.processes
        self._steps = (self._recipe.epochs or 0) * batches.steps_per_epoch  # 0 in a timed run.
        self._warned = False
        self.position = keeper.restore()

    @property
    def kept_epoch(self) -> int | None:
        return kept_epoch(self.position.metrics, self._recipe.keep)

    @property
    def _epoch(self) -> int:
        return len(self.position.metrics) + 1

    def _done(self) -> float:
        """The share of the run that is done."""
        return self.position.step / self._steps if self._steps else self.position.spent

    def run(self, progress: bool, finish: Callable[[], None]) -> None:
        """Trains, then calls `finish`. On Ctrl-C or SIGTERM, saves and passes the signal on."""
        size, shown = self._batches.images_per_epoch, progress and self._processes.is_first
        epochs = self._recipe.epochs
        done = (self._epoch - 1) * size + self.position.images
        self._keeper.save_metrics(self.position)
        with (
            deferred_signals() as signalled,
            ProgressBar("Training", (epochs or 1) * size, done=done, shown=shown) as bar,
        ):
            while self._done() < 1 or self.position.images:
                bar.title = f"Epoch {self._epoch}" + (f"/{epochs}" if epochs else "")
                self._clock = time.perf_counter()
                if not self._train_epoch(bar, signalled):
                    break
                self._end_epoch(bar)
            else:
                finish()
                return
        raise KeyboardInterrupt  # The signal's own handler returned, or another process got it.

    def _train_epoch(self, bar: ProgressBar, signalled: Callable[[], bool]) -> bool:
        """Takes the epoch's remaining steps, and says whether to go on."""
        position, steps = self.position, self._batches.steps_per_epoch
        if position.step == self._epoch * steps or self._done() >= 1:
            return True  # It was saved between the last step and validation.
        device = self._processes.device
        every = steps_between_reads(device)
        sums = torch.zeros(2, device=device)
        for batch in self._batches.rest_of_epoch(position.step, self._done):
            started = time.perf_counter()
            rate = learning_rate(self._recipe, position.step, steps, position.spent)
            sums += self._learner.step(batch, position.step, rate)
            position.step += 1
            position.images += batch.total
            stop = due = False
            if position.step % every == 0 or position.step % steps == 0:
                stop, due = self._read(sums, signalled())
            position.step_seconds += time.perf_counter() - started
            bar.advance(batch.total, share=position.spent)
            if stop or (due and position.step % steps):
                self._check_weights()
                self._count_time()
                self._keeper.save(position)
            if stop:
                return False
            if self._done() >= 1:
                break
        return True

    def _read(self, sums: torch.Tensor, signalled: bool) -> tuple[bool, bool]:
        """Empties the sums into the position. All processes agree on time, stopping and saving."""
        own = torch.tensor([float(signalled), float(self._keeper.is_due()), self._spent()])
        summed = self._processes.summed(torch.cat([sums, sent(own, sums.device)]))
        loss, right, stop, due, self.position.spent = summed.tolist()
        sums.zero_()
        if not math.isfinite(loss):
            self._diverged()
        self.position.loss += loss
        self.position.right += right
        return bool(stop), bool(due)

    def _spent(self) -> float:
        """The share of a timed run's minutes that has passed on the first process's clock."""
        if not (self._recipe.minutes and self._processes.is_first):
            return 0.0
        earlier = sum(line["seconds"] for line in self.position.metrics) + self.position.seconds
        return min(1.0, (earlier + time.perf_counter() - self._clock) / (60 * self._recipe.minutes))

    def _end_epoch(self, bar: ProgressBar) -> None:
        self._check_weights()
        verdict = judge(self._learner, self._data)
        if not verdict.finite:
            self._diverged()
        self._count_time()
        epoch, ended = self._epoch, self.position
        line = self._line(verdict)
        self.position = Position(step=ended.step, spent=ended.spent, metrics=[*ended.metrics, line])
        last = self._done() >= 1
        due = self._processes.on_first(lambda: self._keeper.is_due(epoch_ended=True))
        if self.kept_epoch == epoch:
            self._keeper.keep(epoch, copy=not (last or due))
        if last:
            self._keeper.save_weights()
        elif due:
            self._keeper.save(self.position)
        line |= _timing(ended, ended.seconds + time.perf_counter() - self._clock)
        self._keeper.save_metrics(self.position)
        bar.say(f"{bar.title}: loss {line['train_loss']:.4f}, {headline(line)}, {bar.pace()}")
        self._warn(verdict, line, last)

    def _line(self, verdict: Verdict) -> dict[str, Any]:
        position, steps = self.position, self._batches.steps_per_epoch
        return {
            "epoch": self._epoch,
            "step": position.step,
            "train_loss": position.loss / position.images,
            "train_accuracy": position.right / position.images,
            "train_count": position.images,
            **verdict.figures,
            "collapsed": verdict.collapse is not None,
            "learning_rate": learning_rate(self._recipe, position.step - 1, steps, position.spent),
            "world_size": self._processes.size,
            **_timing(position, position.seconds),
        }

    def _count_time(self) -> None:
        now = time.perf_counter()
        self.position.seconds += now - self._clock
        self._clock = now

    def _check_weights(self) -> None:
        if not self._processes.on_first(self._learner.is_finite):
            self._diverged()

    def _diverged(self) -> NoReturn:
        self._keeper.save_weights()
        precision = self._learner.precision
        raise TorchcapsError(
            health.divergence(self._recipe, precision, self._epoch, self.kept_epoch)
        )

    def _warn(self, verdict: Verdict, line: Mapping[str, Any], last: bool) -> None:
        if self._warned or not self._processes.is_first:
            return
        if verdict.collapse and (last or line["step"] >= _STEPS_BEFORE_COLLAPSE):
            problem = f"training has collapsed in epoch {line['epoch']}: {verdict.collapse}"
        elif last and verdict.at_chance:
            problem = "training ended no better than chance on the validation images"
        else:
            return
        self._warned = True
        warn(f"{problem} (loss {line['train_loss']:.3f}). {health.advice(self._recipe)}")


def _timing(position: Position, seconds: float) -> dict[str, float]:
    return {
        "seconds": seconds,
        "step_seconds": position.step_seconds,
        "images_per_second": position.images / seconds,
    }
