"""Starting from another run's weights."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torchcaps.checkpoint import Run, load
from torchcaps.data import Data, load_data
from torchcaps.errors import TorchcapsError
from torchcaps.messages import notice
from torchcaps.models import Classifier

_CHOSEN_FROM_CLASS_COUNT = ("absent_weight", "shared")


class InitialWeights:
    """The run that a fine-tuning starts from."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._weights = load(run.path).state_dict()

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for tensor in self._weights.values():
            digest.update(tensor.contiguous().numpy().tobytes())
        return digest.hexdigest()[:16]

    def load_data(self, source: Any, options: Mapping[str, Any]) -> Data:
        """The new data, with its own classes and pixel range, in the shape that the run takes."""
        before = self.run.preprocessing
        data = load_data(source, **{"image_size": before.shape[1:], "fit": before.fit, **options})
        if data.preprocessing.shape[1:] != before.shape[1:]:
            height, width = before.shape[1:]
            raise TorchcapsError(
                f"{self.run.path} takes images of {height}×{width}: leave out image_size"
            )
        return load_data(data, preprocessing=replace(data.preprocessing, shape=before.shape))

    def options(self, data: Data) -> dict[str, Any]:
        """The run's model options, but for those that have to be chosen anew."""
        anew = _CHOSEN_FROM_CLASS_COUNT * (len(data.class_names) != len(self.run.class_names))
        return {name: value for name, value in self.run.options.items() if name not in anew}

    def copy_into(self, model: Classifier) -> None:
        """Copies every weight but those that belong to other classes or to another decoder."""
        same_classes = tuple(model.class_names) == self.run.class_names
        weights = model.state_dict()
        fitting = {
            n for n, t in self._weights.items() if n in weights and t.shape == weights[n].shape
        }
        fresh = {name.rpartition(".")[0] for name in weights.keys() - fitting}
        if not same_classes:
            fresh |= {name.rpartition(".")[0] for name in weights if name.startswith("classes.")}
        dropped = {name.rpartition(".")[0] for name in self._weights.keys() - weights.keys()}
        for layer in sorted(fresh | dropped):
            if not layer.startswith(("classes", "decoder")):
                raise TorchcapsError(
                    f"the model's options change its layer {layer!r}, so the weights of "
                    f"{self.run.path} do not fit: leave those options as that run has them"
                )
        taken = {n: self._weights[n] for n in fitting if n.rpartition(".")[0] not in fresh}
        model.load_state_dict(weights | taken)
        but = f", but for the layers {', '.join(sorted(fresh))}" if fresh else ""
        notice("Starting from the weights of %s%s.", self.run.path, but)
