"""Starting from another run's weights."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from torchcaps.checkpoint import Run, load
from torchcaps.data import Data, load_data
from torchcaps.errors import TorchcapsError
from torchcaps.messages import notice
from torchcaps.models import Classifier
from torchcaps.models.adaptation import format_size
from torchcaps.models.config import FROM_DATA


def weights_fingerprint(weights: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in weights.values():
        digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


class InitialWeights:
    """The run that a fine-tuning starts from."""

    def __init__(self, run: Run) -> None:
        self.run = run
        model = load(run.path)
        self._config, self._weights = model.config, model.state_dict()

    def fingerprint(self) -> str:
        return weights_fingerprint(self._weights)

    def load_data(self, source: Any, options: Mapping[str, Any]) -> Data:
        """The new data, with its own classes and pixel range, in the shape that the run takes."""
        before = self.run.preprocessing
        fixed = {"dims": before.dims, "image_size": before.shape[1:], "fit": before.fit}
        data = load_data(source, **{**fixed, **options})
        if data.preprocessing.shape[1:] != before.shape[1:]:
            raise TorchcapsError(
                f"{self.run.path} takes images of {format_size(before.shape[1:])}: "
                "leave out image_size"
            )
        return load_data(data, preprocessing=replace(data.preprocessing, shape=before.shape))

    def options(self, data: Data) -> dict[str, Any]:
        """The run's model options, but for those that have to be chosen anew."""
        same_count = len(data.class_names) == len(self.run.class_names)
        anew = FROM_DATA + (() if same_count else self._config.chosen_from_classes)
        return {name: value for name, value in self.run.options.items() if name not in anew}

    def copy_into(self, model: Classifier) -> None:
        """Copies every weight but those that belong to other classes or to another decoder."""
        same_classes = tuple(model.class_names) == self.run.class_names
        weights = model.state_dict()
        fitting = {
            n for n, t in self._weights.items() if n in weights and t.shape == weights[n].shape
        }
        head = model.head_layers()

        def layers(names: Iterable[str]) -> set[str]:
            return {name.rpartition(".")[0] for name in names}

        def within(layer: str, parts: Iterable[str]) -> bool:
            return any(f"{layer}.".startswith(f"{part}.") for part in parts)

        fresh = layers(weights.keys() - fitting)
        if not same_classes:
            fresh |= {layer for layer in layers(weights) if within(layer, head)}
        for layer in sorted(fresh | layers(self._weights.keys() - weights.keys())):
            if not within(layer, (*head, "decoder")):
                raise TorchcapsError(
                    f"the model's options change its layer {layer!r}, so the weights of "
                    f"{self.run.path} do not fit: leave those options as that run has them"
                )
        taken = {n: self._weights[n] for n in fitting if n.rpartition(".")[0] not in fresh}
        model.load_state_dict(weights | taken)
        but = f", but for the layers {', '.join(sorted(fresh))}" if fresh else ""
        notice("Starting from the weights of %s%s.", self.run.path, but)
