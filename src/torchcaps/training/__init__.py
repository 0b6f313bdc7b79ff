"""Training. It also exports `torchcaps.inference`'s functions, as the first release did."""

from torchcaps.inference import evaluate, predict, write_csv
from torchcaps.training.callbacks import Epoch, TensorBoard
from torchcaps.training.options import TrainingOptions
from torchcaps.training.system import info
from torchcaps.training.trainer import train

__all__ = [
    "Epoch",
    "TensorBoard",
    "TrainingOptions",
    "evaluate",
    "info",
    "predict",
    "train",
    "write_csv",
]
