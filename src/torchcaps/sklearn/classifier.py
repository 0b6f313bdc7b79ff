"""`CapsNetClassifier`: `train` and the trained model behind scikit-learn's interface."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils import Tags, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, is_multilabel
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from torchcaps.checkpoint import load
from torchcaps.checkpoint.migration import upgraded_estimator
from torchcaps.checkpoint.model import build
from torchcaps.data import Data, load_data
from torchcaps.data.inputs import Inputs
from torchcaps.devices import choose_device
from torchcaps.errors import TorchcapsError
from torchcaps.inference.scoring import finite, forward_batches
from torchcaps.models import Output
from torchcaps.models.base import evaluating
from torchcaps.nn import set_backend
from torchcaps.ops.backends import Backend
from torchcaps.sklearn import inputs
from torchcaps.sklearn.pickling import packed_registration, restore_registration
from torchcaps.tasks import THRESHOLD
from torchcaps.training import train

_BATCH_SIZE = 128


class CapsNetClassifier(
    ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, BaseEstimator
):
    """Any registered network as a scikit-learn classifier, and as a transformer to capsules.

    `X` holds images [N,H,W], [N,C,H,W] or [N,H,W,C]; or flat rows, which are square grey images
    unless `input_shape` says otherwise; or, with `dims`, signals or volumes. Its values are scaled
    linearly by what `fit` saw, and are never clipped; bytes after 0..1, or the reverse, are
    refused. `y` holds a label for each row, or for several labels a matrix of 0 and 1.

    Args:
        model: One of `torchcaps.models.list_models()`. By default as in `train`.
        epochs: In place of the recipe's.
        minutes: Train for this long, in place of a number of epochs.
        batch_size: In place of the recipe's.
        learning_rate: In place of the recipe's.
        patience: Stop once this many epochs in a row have not improved on validation.
        recipe: "default", "long", "digits", "photos", "paper" or a TOML file.
        settings: Any other keys of the recipe, such as `{"augmentation.flip": True}`.
        options: Keywords for `create_model`, such as `{"decoder": False}`.
        backbone: A pretrained encoder, as in `train`.
        unfreeze: How many of its last blocks train too.
        dims: 1 for signals [N,L] or [N,C,L], 2 for images, 3 for volumes.
        input_shape: The shape of each flat row, with or without its channels: (3, 32, 32).
        channels_last: The layout of rows whose shape leaves it open.
        pixel_range: The values that become 0 and 1. By default measured.
        random_state: Decides the first weights, the validation split and every later draw.
        device: "auto" takes an accelerator if there is one.
        precision: That of training; predictions are in float32.
        backend: "auto", "reference", "cpu" or "triton".
        verbose: Whether to show progress on standard error.

    Attributes:
        classes_: The labels, in the order of the columns of `predict_proba`.
        model_: The trained network.
        history_: The metrics of each epoch.

    Examples:
        >>> import numpy as np
        >>> X, y = np.random.RandomState(0).rand(64, 144), np.array(["dim", "bright"] * 32)
        >>> X[y == "dim"] *= 0.2
        >>> classifier = CapsNetClassifier("cnn", epochs=8, options={"stem_channels": 4})
        >>> classifier.fit(X, y).predict(X[:2]).tolist()
        ['dim', 'bright']
    """

    def __init__(
        self,
        model: str | None = None,
        *,
        epochs: int | None = None,
        minutes: float | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        patience: int | None = None,
        recipe: str = "default",
        settings: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        backbone: str | None = None,
        unfreeze: int | None = None,
        dims: int = 2,
        input_shape: Sequence[int] | None = None,
        channels_last: bool | None = None,
        pixel_range: tuple[float, float] | None = None,
        random_state: int | np.random.RandomState | None = 0,
        device: str = "auto",
        precision: str = "auto",
        backend: Backend = "auto",
        verbose: bool = False,
    ) -> None:
        self.model = model
        self.epochs = epochs
        self.minutes = minutes
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.patience = patience
        self.recipe = recipe
        self.settings = settings
        self.options = options
        self.backbone = backbone
        self.unfreeze = unfreeze
        self.dims = dims
        self.input_shape = input_shape
        self.channels_last = channels_last
        self.pixel_range = pixel_range
        self.random_state = random_state
        self.device = device
        self.precision = precision
        self.backend = backend
        self.verbose = verbose

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Trains afresh. A validation split of `X` picks the weights.

        Args:
            X: The images, signals or volumes.
            y: Their labels.
            groups: Each row's patient or object. None of them is divided by the validation split.
        """
        if hasattr(self, "model_"):  # A fit that fails must not leave the last one's model.
            delattr(self, "model_")
        rows, targets = validate_data(self, _plain(X), y, allow_nd=True, multi_output=True)
        labels = self._encode(targets)
        check_consistent_length(rows, groups)
        shape = inputs.row_shape(rows.shape[1:], self.dims, self.input_shape)
        self._row_shape = rows.shape[1:]
        self._layout = shape, self.dims, self.channels_last
        arranged = inputs.arranged(rows, *self._layout)
        scaling = inputs.fit_scaling(arranged, self.pixel_range)
        self._peaks = inputs.peak_range(rows)
        data = load_data(
            (arranged, labels, groups),
            preprocessing=scaling,
            channels_last=False,
            multi_label=is_multilabel(targets),
        )
        self._train(replace(data, class_names=tuple(map(str, self.classes_))))
        self._n_features_out = self._features(rows[:1]).shape[1]
        return self

    def _encode(self, y: Any) -> np.ndarray:
        """Sets `classes_`, and returns indices into it, or a mask for several labels."""
        check_classification_targets(y)
        if is_multilabel(y):
            self.classes_, self._label_type = np.arange(y.shape[1]), y.dtype
            return (y.toarray() if hasattr(y, "toarray") else y) > 0
        self.classes_, labels = np.unique(column_or_1d(y, warn=True), return_inverse=True)
        if len(self.classes_) < 2:
            raise TorchcapsError("y has only one class: training needs two or more")
        return labels.astype(np.int64)

    def _train(self, data: Data) -> None:
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        own = ("dims", "input_shape", "channels_last", "pixel_range", "random_state", "verbose")
        given = self.get_params(deep=False).items()
        keywords = {key: value for key, value in given if key not in own and value is not None}
        with tempfile.TemporaryDirectory() as folder:
            self._run = train(data=data, out=folder, seed=seed, progress=self.verbose, **keywords)
            self.model_ = load(folder, device=self.device, backend=self.backend)
        self.history_ = list(self._run.metrics)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The labels, of the type that `fit` was given."""
        decisions = self._decisions(X)
        if self.model_.multi_label:
            return (decisions > 0).numpy().astype(self._label_type)
        return self.classes_[decisions.argmax(1).numpy()]

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """[N, classes]. Capsule lengths are divided by their sum, which does not calibrate them.

        With several labels, each class's own score.
        """
        rows = self._rows(X)
        if self.model_.multi_label:
            return self._outputs(rows, lambda out, _: out.scores).clamp(0, 1).numpy()
        return self._outputs(rows, _log_scores).softmax(1).numpy()

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """[N, classes]: capsule lengths, or logits. For two classes, the second's log odds [N].

        With several labels, each class's score less one half.
        """
        if self._is_binary():
            logs = self._outputs(self._rows(X), _log_scores)
            return (logs[:, 1] - logs[:, 0]).numpy()
        return self._decisions(X).numpy()

    def transform(self, X: ArrayLike) -> np.ndarray:
        """The class capsules, flat: [N, classes × capsule size].

        A network without capsules gives its last hidden layer, or else its logits.
        """
        return self._features(self._rows(X))

    def _is_binary(self) -> bool:
        check_is_fitted(self)
        return len(self.classes_) == 2 and not self.model_.multi_label

    def _decisions(self, X: ArrayLike) -> Tensor:
        rows = self._rows(X)
        if self.model_.multi_label:
            return self._outputs(rows, lambda out, _: out.scores - THRESHOLD)
        return self._outputs(rows, lambda out, _: out.scores if out.logits is None else out.logits)

    def _features(self, rows: np.ndarray) -> np.ndarray:
        def features(out: Output, images: Tensor) -> Tensor:
            if out.capsules is not None:
                return out.capsules
            with evaluating(self.model_):
                return self.model_.trace(images).features

        return self._outputs(rows, features).flatten(1).numpy()

    def _rows(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        rows = validate_data(self, _plain(X), allow_nd=True, reset=False)
        if rows.shape[1:] != self._row_shape:
            raise TorchcapsError(
                f"the rows of X have shape {rows.shape[1:]}, but in fit they had {self._row_shape}"
            )
        if self._run.preprocessing.dims > 1:
            inputs.check_scale(rows, self._run.preprocessing.pixel_range, self._peaks)
        return rows

    def _outputs(self, rows: np.ndarray, pick: Callable[[Output, Tensor], Tensor]) -> Tensor:
        arranged = inputs.arranged(rows, *self._layout)
        scaling = replace(self._run.preprocessing, clip=False)
        batches = Inputs(arranged, scaling, channels_last=False).batches(_BATCH_SIZE)
        passes = forward_batches(self.model_, batches)
        return torch.cat([finite(pick(out, images)) for out, images, _ in passes])

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.classifier_tags.multi_label = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        tags.non_deterministic = self.minutes is not None
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """As in a run folder, the network is its name, its options and its weights."""
        state = dict(super().__getstate__())
        name = self.model
        if self.__sklearn_is_fitted__():
            name = self.model_.name
            state["model_"] = {key: t.cpu() for key, t in self.model_.state_dict().items()}
        return state | {"_registration": (name, packed_registration(name))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgraded_estimator(dict(state))
        restore_registration(*state.pop("_registration"))
        weights = state.pop("model_", None)
        super().__setstate__(state)
        if weights is not None:
            model = build(self._run)
            model.load_state_dict(weights)
            self.model_ = model.eval()
            with suppress(TorchcapsError):  # Without that device, it predicts on the CPU.
                model.to(choose_device(self.device))
            on_cpu = next(model.parameters()).is_cpu
            set_backend(model, "auto" if on_cpu and self.backend == "triton" else self.backend)


def _plain(X: Any) -> Any:
    return X.detach().cpu().numpy() if isinstance(X, Tensor) else X


def _log_scores(out: Output, _: Tensor) -> Tensor:
    """What softmax turns into probabilities."""
    if out.logits is not None:
        return out.logits
    return out.scores.clamp(min=torch.finfo(out.scores.dtype).tiny).log()
