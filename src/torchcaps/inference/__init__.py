"""Evaluation and prediction with a trained model."""

from torchcaps.inference.evaluation import evaluate
from torchcaps.inference.prediction import predict
from torchcaps.inference.predictions_csv import write_csv

__all__ = ["evaluate", "predict", "write_csv"]
