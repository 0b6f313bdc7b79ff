"""Progress on standard error: a bar in a terminal, an occasional line in a log."""

import time
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from torchcaps.messages import printable

_SECONDS_BETWEEN_LINES = 30


class ProgressBar:
    """Counts `unit`s, and shows their rate and the time left. A `total` of 0 is not yet known."""

    def __init__(
        self,
        title: str,
        total: int,
        *,
        done: int = 0,
        shown: bool = True,
        unit: str = "images",
        delay: float = 0.5,
    ) -> None:
        self.title, self.total, self._unit, self._delay = printable(title), total, unit, delay
        self._done = self._done_before = done
        self._console = Console(stderr=True, quiet=not shown, markup=False, highlight=False)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[pace]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            redirect_stderr=shown,
        )
        self._task = self._bar.add_task(self.title, total=None, pace="")
        self._started = self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def advance(self, count: int, *, share: float = 0.0) -> None:
        """Counts some more. Where their total is not known, `share` is the part that is done."""
        self._done += count
        if share:
            self.total = round(self._done / share)
        now = time.monotonic()
        if not self._console.is_interactive:
            if now - self._last_line >= _SECONDS_BETWEEN_LINES:
                done = f"{self._done / self.total:.0%} of all" if self.total else f"{self._done:,}"
                self.say(f"{self.title}: {done}, {self.pace()}")
        elif now - self._started >= self._delay:
            fields = {"description": self.title, "completed": self._done, "pace": self.pace()}
            self._bar.update(self._task, total=self.total or None, **fields)  # type: ignore[arg-type]
            self._bar.start()

    def pace(self) -> str:
        """The rate and the time left; empty until something has been counted."""
        if self._done == self._done_before:
            return ""
        rate = (self._done - self._done_before) / max(time.monotonic() - self._started, 1e-6)
        left = timedelta(seconds=round(max(self.total - self._done, 0) / rate))
        return f"{rate:,.0f} {self._unit}/s" + (f", {left} left" if self.total else "")

    def say(self, line: str) -> None:
        """Prints a line that stays."""
        self._console.print(line, soft_wrap=True, emoji=False)
        self._last_line = time.monotonic()
