"""The settings of a training, checked, and fitted to the amount of data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Literal, Self

from torchcaps import settings
from torchcaps.settings import Count, CountOrZero, Share, ShareBelowOne

LENGTHS = ("epochs", "minutes")
_STEPS_TO_SETTLE = 2000  # By then, running means with a momentum of 0.01 have lost their start.
_SMALLEST_BATCH = 16
# Far above any use, and low enough for their products to fit in float32.
Amount = Annotated[settings.Amount, ("at_most", 10**9)]
Positive = Annotated[settings.Positive, ("at_most", 10**9)]


def _yields(*, to: set[str], off: Any, only_users: bool = False) -> dict[str, Any]:
    """Marks a key whose inherited value becomes `off` where a later source gives one of `to`.

    With `only_users`, shipped recipes do not switch it off: their values are only defaults.
    """
    return {"to": to, "off": off, "only_users": only_users}


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The keywords of `torchcaps.data.augment`, and how they fade."""

    shift: CountOrZero = 0
    rotation: Amount = 0.0
    scale: ShareBelowOne = 0.0
    shear: Amount = 0.0
    elastic: Amount = 0.0
    flip: bool = False
    shift_share: ShareBelowOne = 0.0
    gain: ShareBelowOne = 0.0
    noise: Amount = 0.0
    fade: Share = 0.0

    @property
    def is_off(self) -> bool:
        return not any(self.keywords(0).values())

    def keywords(self, done: float) -> dict[str, Any]:
        """The keywords once this share of the run is done."""
        strength = min(1.0, max(1 - done, 0) / self.fade) if self.fade else 1.0
        faded = {
            name: getattr(self, name) * strength
            for name in ("rotation", "scale", "shear", "elastic", "shift_share", "gain", "noise")
        }
        return faded | {"shift": round(self.shift * strength), "flip": self.flip}


@dataclass(frozen=True, kw_only=True)
class Loss:
    """The keywords of `torchcaps.capsule_loss`."""

    m_plus: Share = 0.9
    m_minus: Share = 0.1
    absent_weight: Amount | None = None
    reconstruction_weight: Amount | None = None


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Every key of a recipe; docs/training.md describes each.

    With neither `epochs` nor `minutes`, `fitted` chooses the epochs. Interrupted runs are resumed
    from their recorded recipe, so a new key's default must leave training as it was.
    """

    epochs: Count | None = field(default=None, metadata=_yields(to={"minutes"}, off=None))
    minutes: Positive | None = field(default=None, metadata=_yields(to={"epochs"}, off=None))
    target_images: Count = 1
    min_epochs: Count = 1
    max_epochs: Count | None = None
    length_factor: CountOrZero = field(
        default=0, metadata=_yields(to={"epochs", "minutes"}, off=0, only_users=True)
    )
    batch_size: Count = 128
    min_steps: CountOrZero = field(default=0, metadata=_yields(to={"batch_size"}, off=0))

    optimizer: Literal["adam", "adamw", "rmsprop", "muon"] = "adam"
    learning_rate: Positive = 1e-3
    scale_rate: bool = field(
        default=True, metadata=_yields(to={"learning_rate"}, off=False, only_users=True)
    )
    beta1: ShareBelowOne = 0.9
    beta2: ShareBelowOne = 0.999
    epsilon: Positive = 1e-8
    weight_decay: Amount = 0.0
    clip_norm: Amount = 0.0
    average: ShareBelowOne = 0.0
    batch_norm: Literal["measured", "measured-if-short", "running", "frozen"] = "measured"

    schedule: Literal["constant", "one-cycle", "cosine", "exponential", "inverse-time"] = "constant"
    warmup: ShareBelowOne = 0.0
    decay_rate: Annotated[float, ("above", 0), ("at_most", 1)] = 0.96
    decay_steps: Count = 2000
    min_learning_rate: Amount = 0.0
    halve_after_epoch: Count | None = None

    centre: bool = False
    balance: Share = 0.0
    validation: ShareBelowOne = 0.1
    validation_from: CountOrZero = field(
        default=0,
        metadata=_yields(to={"validation", "patience", "keep=best"}, off=0, only_users=True),
    )
    validation_limit: Count | None = None
    patience: Count | None = None
    keep: Literal["best", "last"] = "best"
    small_sample_correction: bool = False

    augmentation: Augmentation = field(default_factory=Augmentation)
    loss: Loss = field(default_factory=Loss)
    options: dict[str, Any] = field(default_factory=dict)

    def fitted(self, count: int) -> Self:
        """The recipe with its epochs, batch size and rate chosen for epochs of `count` images."""
        if self.minutes:
            return self
        usual = max(round(self.target_images / count), self.min_epochs)
        usual = min(usual, self.max_epochs or usual)
        epochs = max(self.epochs or usual, self.length_factor * usual)
        batch = self.batch_size
        while batch // 2 >= _SMALLEST_BATCH and epochs * math.ceil(count / batch) < self.min_steps:
            batch //= 2
        rate = self.learning_rate * (math.sqrt(batch / self.batch_size) if self.scale_rate else 1)
        fitted = replace(self, epochs=epochs, batch_size=batch, learning_rate=rate)
        if self.batch_norm == "measured-if-short":
            is_short = epochs * math.ceil(count / batch) < _STEPS_TO_SETTLE
            return replace(fitted, batch_norm="measured" if is_short else "running")
        return fitted


def switched_off(table: Mapping[str, Any], *, by_user: bool) -> dict[str, Any]:
    """The keys of a `Recipe` that yield to those of this table, with the values that they take."""
    given = {text for k, v in table.items() if v is not None for text in (k, f"{k}={v}")}
    rules = {each.name: each.metadata for each in fields(Recipe) if each.metadata}
    return {
        name: rule["off"]
        for name, rule in rules.items()
        if given & rule["to"] and (by_user or not rule["only_users"])
    }
