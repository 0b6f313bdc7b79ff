"""The registry of networks, and the factory that builds one from its name and options."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, TypeVar, get_type_hints

from torch import nn

from torchcaps.errors import TorchcapsError
from torchcaps.models.base import Classifier
from torchcaps.models.config import FORMER, Config, config_of_function, is_plain
from torchcaps.models.custom import build_custom
from torchcaps.models.size import check_size
from torchcaps.nn import set_backend
from torchcaps.nn.former import former_defaults
from torchcaps.ops.backends import Backend
from torchcaps.plugins import load_entry_points
from torchcaps.settings import parse

_Build = TypeVar("_Build", bound=Callable[..., nn.Module])


@dataclass(frozen=True)
class ModelEntry:
    """What a registration says about a network."""

    build: Callable[[Any], Classifier]
    config: type[Config]
    title: str
    recipes: Mapping[str, Any]
    built_in: bool

    @property
    def options(self) -> dict[str, Any]:
        """The type of each keyword that `create_model` accepts."""
        return {option.name: option.type for option in fields(self.config) if option.name != FORMER}


_MODELS: dict[str, ModelEntry] = {}


def register_model(
    name: str, *, title: str | None = None, recipes: Mapping[str, Any] | None = None
) -> Callable[[_Build], _Build]:
    """Makes a network known to `create_model`, `train`, `load` and every command.

    Decorate a function `build(input_shape, num_classes, *, width=64)` that returns any
    `torch.nn.Module`. Its keywords are the network's options, which a run records. The module's
    `forward(images)` returns one of:

    - class capsules [B, J, D]: their lengths are the scores, and the loss is the margin loss;
    - scores [B, J] that cannot leave 0..1, such as capsule lengths: the margin loss too;
    - logits or a softmax [B, J]: the loss is cross-entropy;
    - an `Output`. To reconstruct as well, take `forward(images, labels=None)`.

    As in timm, `forward` may be `forward_head(forward_features(images))`; `train` then caches
    features that are frozen, and fits a `Familiarity` that the module holds as `familiarity`. The
    module may also define `layer_rates`, `head_layers` and `evidence_layer`, as `Classifier` does.

    Args:
        name: Letters, digits, `-` and `_`.
        title: What reports call it. By default its name.
        recipes: For any shipped recipe, the settings that differ for this network, such as
            `{"default": {"learning_rate": 1e-3}}`.

    Examples:
        >>> import math
        >>> from torch import nn
        >>> @register_model("linear")
        ... def linear(input_shape, num_classes, *, bias=True):
        ...     layer = nn.Linear(math.prod(input_shape), num_classes, bias)
        ...     return nn.Sequential(nn.Flatten(), layer)
        >>> create_model("linear", bias=False).config.bias
        False
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name):
        raise TorchcapsError(
            f"register_model: expected a name of letters, digits, - and _, as in "
            f'@register_model("mine"), received {name!r}'
        )

    def register(build: _Build) -> _Build:
        # A user's own name may be taken again, since a notebook's cell may run again.
        if name in _MODELS and _MODELS[name].built_in:
            raise TorchcapsError(f"the model {name!r} is built in: choose another name")
        built_in = getattr(build, "__module__", "").startswith(f"{__package__}.")
        function: Callable[..., nn.Module] = build
        make: Callable[[Any], Classifier]
        if inspect.isclass(build) and issubclass(build, Classifier):
            make, config = build, get_type_hints(build.__init__)["config"]
        else:
            make, config = partial(build_custom, function), config_of_function(build)
        _MODELS[name] = ModelEntry(make, config, title or name, recipes or {}, built_in)
        return build

    return register


def list_models() -> list[str]:
    """The names that `create_model` accepts.

    Examples:
        >>> "capsnet" in list_models()
        True
    """
    load_entry_points()
    return list(_MODELS)


def default_model(situation: str | None = None) -> str:
    """The network for "backbone", "signals" or "volumes", or else the first."""
    meant = (
        name
        for name, entry in _MODELS.items()
        if situation in getattr(entry.build, "default_for", ())
    )
    return next(meant, next(iter(_MODELS)))


def model_entry(name: str) -> ModelEntry:
    if name not in _MODELS and name not in list_models():
        raise TorchcapsError(
            f"unknown model {name!r}: expected one of {', '.join(_MODELS)}. For a network of "
            "your own, import the file that registers it: --import FILE"
        )
    return _MODELS[name]


def create_model(
    name: str,
    input_shape: Sequence[int] = (1, 28, 28),
    num_classes: int = 10,
    *,
    backend: Backend = "auto",
    **options: Any,
) -> Classifier:
    """Builds a network with fresh weights. With no options it is exactly its paper's.

    For large inputs or many classes the network adapts, so that its size stays near the paper's;
    `model.config.adaptations()` says how.

    Args:
        name: One of `list_models()`, such as "capsnet", "ar-capsnet" or "cnn".
        input_shape: (C, H, W) for images, (C, length) for signals, (C, depth, H, W) for volumes.
        num_classes: J.
        backend: "auto", "reference", "cpu" or "triton".
        **options: The network's own options, such as `decoder=False` or `iterations=1`.

    Examples:
        >>> model = create_model("capsnet", input_shape=(1, 28, 28), num_classes=10)
        >>> sum(parameter.numel() for parameter in model.parameters())
        8215568
    """
    entry = model_entry(name)
    if unknown := [option for option in options if option not in (*entry.options, FORMER)]:
        raise TorchcapsError(
            f"{name} has no option {unknown[0]!r}: expected one of {', '.join(entry.options)}"
        )
    config = parse(entry.config, {"input_shape": input_shape, "num_classes": num_classes} | options)
    if config.dims not in (1, 2, 3):
        raise TorchcapsError(
            f"input_shape: expected the channels and 1, 2 or 3 sizes, received {input_shape!r}"
        )
    for option, value in vars(config).items():
        if not is_plain(value):
            raise TorchcapsError(f"{option}: expected a value that JSON can hold, not {value!r}")
    try:
        with former_defaults(config._former_defaults):
            check_size(entry.build, config)
            model = entry.build(config)
    except ValueError as error:
        raise TorchcapsError(f"cannot build {name} with these options: {error}") from error
    model.name, model.title = name, entry.title
    set_backend(model, backend)
    return model
