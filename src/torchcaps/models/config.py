"""A network's options: a frozen dataclass whose annotations say what each may be."""

import inspect
import json
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, make_dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Self, get_type_hints

from torchcaps.settings import Count

FROM_DATA = ("input_shape", "num_classes", "multi_label")
FORMER = "_former_defaults"
_RESERVED = ("name", "backend")  # Arguments of `create_model` itself.
_STARRED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)

# A count that costs time and memory, but adds no weights by which to judge its size.
Repeats = Annotated[int, ("at_least", 1), ("at_most", 1000)]


@dataclass(frozen=True, kw_only=True)
class Config:
    """A network's options. One that is None is chosen from the input and the classes."""

    chosen_from_classes: ClassVar[tuple[str, ...]] = ()  # Chosen anew for other classes.
    replaces_download: ClassVar[tuple[str, ...]] = ()  # With these, no weights are fetched.
    mean_option: ClassVar[str | None] = None  # Takes the mean pixel under a recipe's `centre`.

    input_shape: tuple[Count, ...] = (1, 28, 28)
    num_classes: Count = 10
    _former_defaults: bool = False  # No option: only stored runs have it. See `nn/former.py`.

    @property
    def dims(self) -> int:
        """1 for signals, 2 for images, 3 for volumes."""
        return len(self.input_shape) - 1

    def resolved(self) -> Self:
        """The same options with every None replaced by its choice."""
        return self

    def adaptations(self) -> list[str]:
        """Sentences that say where these resolved options depart from the paper's network."""
        return []


def config_of_function(build: Callable[..., object]) -> type[Config]:
    """The options of `build(input_shape, num_classes, ...)`: its keywords that JSON can hold."""
    parameters = list(inspect.signature(build).parameters.values())
    if sum(each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters) < 2:
        raise TypeError(f"{build!r} must take (input_shape, num_classes) first")
    try:
        hints = get_type_hints(
            build.__init__ if inspect.isclass(build) else build, include_extras=True
        )
    except (NameError, TypeError):  # The defaults then tell the types.
        hints = {}
    options = []
    for each in parameters[2:]:
        if each.name in _RESERVED or (each.default is each.empty and each.kind not in _STARRED):
            raise TypeError(
                f"{build!r}: the option {each.name!r} needs a default, and a name other than "
                f"{' and '.join(_RESERVED)}"
            )
        if is_plain(each.default):
            kind = hints.get(each.name) or _type_of(each.default)
            options.append(
                (each.name, kind, field(default_factory=partial(deepcopy, each.default)))
            )
    return make_dataclass("Options", options, bases=(Config,), frozen=True, kw_only=True)


def is_plain(value: object) -> bool:
    """Whether a run's record can hold the value."""
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True


def _type_of(default: object) -> Any:
    if default is None:
        return Any
    return int | float if type(default) is int else type(default)  # As in `dropout=0`.
