"""What `train` calls at the end of each epoch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchcaps.errors import TorchcapsError
from torchcaps.files import PathLike
from torchcaps.models import Classifier


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """What a callback is given. A callback that returns True ends the training.

    Attributes:
        number: Counted from 1.
        metrics: The epoch's line of `metrics.jsonl`.
        history: The lines of all epochs so far, also of those before a `resume`.
        model: The model that was validated. It is not a copy.
        path: The run folder.
    """

    number: int
    metrics: dict[str, Any]
    history: tuple[dict[str, Any], ...]
    model: Classifier
    path: Path


Callback = Callable[[Epoch], object]


class TensorBoard:
    """A callback that logs each epoch's metrics for TensorBoard. It needs the `tensorboard` extra.

    Args:
        folder: Where to write. By default the run's folder `tensorboard`.
    """

    def __init__(self, folder: PathLike | None = None) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise TorchcapsError(
                f"logging for TensorBoard needs the extra `tensorboard` ({error}): "
                "pip install tensorboard"
            ) from error
        self._folder, self._open = folder, SummaryWriter
        self._writer: SummaryWriter | None = None

    def __call__(self, epoch: Epoch) -> None:
        if self._writer is None or epoch.number == 1:
            # Purging hides what an earlier or an interrupted training logged from here on.
            folder = self._folder or epoch.path / "tensorboard"
            self._writer = self._open(str(folder), purge_step=epoch.number)
        for name, value in epoch.metrics.items():
            if isinstance(value, float):
                split, _, figure = name.partition("_")
                tag = f"{figure}/{split}" if split in ("train", "validation") else name
                self._writer.add_scalar(tag, value, epoch.number)
        self._writer.flush()
