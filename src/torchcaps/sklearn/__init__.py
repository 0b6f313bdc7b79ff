"""Any registered network as a scikit-learn estimator."""

from torchcaps.sklearn.classifier import CapsNetClassifier

__all__ = ["CapsNetClassifier"]
