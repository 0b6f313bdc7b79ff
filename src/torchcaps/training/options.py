"""The keywords that `train`, `compare` and their commands share."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import torch

from torchcaps.data_options import DataOptions
from torchcaps.errors import TorchcapsError
from torchcaps.files import PathLike
from torchcaps.messages import unknown
from torchcaps.ops.backends import Backend
from torchcaps.settings import Amount, as_table, checked, merged, without_none

_OF_RECIPE = ("epochs", "minutes", "batch_size", "learning_rate", "patience")
_OF_RUN = ("class_names", "preprocessing")  # The keywords of `load_data` that are no options.


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """Keywords of both `train` and `compare`, beside those of `torchcaps.data.DataOptions`.

    Args:
        recipe: "default", "long", "digits", "photos", "paper" or a TOML file.
        epochs: In place of the recipe's.
        minutes: Train for this long, in place of a number of epochs.
        batch_size: In place of the recipe's; over all processes together.
        learning_rate: In place of the recipe's.
        patience: Stop once this many epochs in a row have not improved on validation.
        settings: Any other keys of the recipe, such as `{"augmentation.flip": True}`.
        options: Keywords for `create_model`, such as `{"decoder": False}`.
        backbone: A pretrained image encoder of `transformers`, by its hub name or its folder.
        unfreeze: How many of the backbone's last blocks train too, at a lower rate.
        data_options: Keywords for `load_data` as one table, such as `{"image_size": 64}`.
        device: "auto" takes an accelerator if there is one.
        precision: "float32", "bfloat16" or "float16"; "auto" takes the fastest that is safe.
        backend: "auto", "reference", "cpu" or "triton".
        checkpoint_seconds: The longest time between checkpoints.
        progress: Whether to show progress on standard error.
    """

    recipe: PathLike = "default"
    epochs: int | None = None
    minutes: float | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    patience: int | None = None
    settings: Mapping[str, Any] | None = None
    options: Mapping[str, Any] | None = None
    backbone: PathLike | None = None
    unfreeze: int | None = None
    data_options: Mapping[str, Any] = field(default_factory=dict)
    device: str | torch.device = "auto"
    precision: str = "auto"
    backend: Backend = "auto"
    checkpoint_seconds: float = 60.0
    progress: bool = True

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """From a function's further keywords. Those for the data join `data_options`."""
        own = [each.name for each in fields(cls)]
        for name in keywords:
            if name not in (known := own + DataOptions.names()):
                raise unknown("keyword", name, known)
        found = cls(**{name: keywords[name] for name in own if name in keywords})
        checked("checkpoint_seconds", Amount, found.checkpoint_seconds)
        table = without_none(as_table("data_options", found.data_options or {}))
        DataOptions.of({name: value for name, value in table.items() if name not in _OF_RUN})
        direct = DataOptions.of({k: v for k, v in keywords.items() if k not in own}).given()
        if twice := direct.keys() & table.keys():
            raise TorchcapsError(f"{min(twice)} is given both as a keyword and in data_options")
        return replace(found, data_options=table | direct)

    def overrides(self) -> dict[str, Any]:
        """All that changes the recipe, as one of its tables. A keyword wins over `settings`."""
        keywords = {name: getattr(self, name) for name in _OF_RECIPE} | {
            "options": as_table("options", self.options or {}),
            "options.backbone": self.backbone and os.fspath(self.backbone),
            "options.unfreeze": self.unfreeze,
        }
        return merged(merged({}, as_table("settings", self.settings or {})), without_none(keywords))
