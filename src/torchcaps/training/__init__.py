"""Training, evaluation and prediction: what the commands call."""

from torchcaps.training.evaluation import evaluate
from torchcaps.training.prediction import predict
from torchcaps.training.spreadsheet import write_csv
from torchcaps.training.start import train
from torchcaps.training.system import info

__all__ = ["evaluate", "info", "predict", "train", "write_csv"]
