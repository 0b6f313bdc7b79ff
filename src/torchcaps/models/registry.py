"""The factory that builds a network from its name and options."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import Field, fields
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from torchcaps.errors import TorchcapsError
from torchcaps.models.ar_capsnet import ARCapsNet, ARCapsNetConfig
from torchcaps.models.ar_capsnet_small import ARCapsNetSmall, ARCapsNetSmallConfig
from torchcaps.models.base import Classifier
from torchcaps.models.capsnet import CapsNet, CapsNetConfig
from torchcaps.models.cnn import CNN, CNNConfig
from torchcaps.models.config import Config
from torchcaps.nn import set_backend
from torchcaps.ops.backends import Backend

_MODELS: dict[str, tuple[Callable[[Any], Classifier], type[Config]]] = {
    CapsNet.name: (CapsNet, CapsNetConfig),
    ARCapsNet.name: (ARCapsNet, ARCapsNetConfig),
    ARCapsNetSmall.name: (ARCapsNetSmall, ARCapsNetSmallConfig),
    CNN.name: (CNN, CNNConfig),
}


def list_models() -> list[str]:
    """The names that `create_model` accepts.

    Examples:
        >>> "capsnet" in list_models()
        True
    """
    return list(_MODELS)


def option_names(name: str) -> list[str]:
    """The keywords that `create_model` accepts for this network."""
    if name not in _MODELS:
        raise TorchcapsError(f"unknown model {name!r}: expected one of {', '.join(_MODELS)}")
    return [field.name for field in fields(_MODELS[name][1])]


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
        name: "capsnet", "ar-capsnet", "ar-capsnet-small" or "cnn".
        input_shape: (C, H, W).
        num_classes: J.
        backend: "auto", "reference", "cpu" or "triton".
        **options: The network's own options, such as `decoder=False` or `iterations=1`.

    Examples:
        >>> model = create_model("capsnet", input_shape=(1, 28, 28), num_classes=10)
        >>> sum(parameter.numel() for parameter in model.parameters())
        8215568
    """
    known = option_names(name)
    if unknown := [option for option in options if option not in known]:
        raise TorchcapsError(
            f"{name} has no option {unknown[0]!r}: expected one of {', '.join(known)}"
        )
    build, config_type = _MODELS[name]
    given = {"input_shape": input_shape, "num_classes": num_classes, **options}
    values = {f.name: _checked(f, given[f.name]) for f in fields(config_type) if f.name in given}
    try:
        model = build(config_type(**values))
    except ValueError as error:
        raise TorchcapsError(f"cannot build {name} with these options: {error}") from error
    set_backend(model, backend)
    return model


def _checked(field: Field[Any], value: Any) -> Any:
    """The value as the field's plain type, whether it came from Python, JSON or TOML."""
    kinds = get_args(field.type) if isinstance(field.type, UnionType) else (field.type,)
    kind, minimum = kinds[0], field.metadata.get("minimum", 1)

    def is_count(entry: object) -> bool:
        return _is_number(entry, numbers.Integral) and entry >= minimum

    if value is None and NoneType in kinds:
        return None
    if get_origin(kind) is tuple:
        length = len(get_args(kind))
        if isinstance(value, Sequence) and len(value) == length and all(map(is_count, value)):
            return tuple(map(int, value))
        expected = f"{length} whole numbers of at least {minimum}"
    elif kind is bool:
        if isinstance(value, bool):
            return value
        expected = "true or false"
    elif kind is int:
        if is_count(value):
            return int(value)
        expected = f"a whole number of at least {minimum}"
    else:
        if _is_number(value, numbers.Real) and 0 <= value < math.inf:
            return float(value)
        expected = "a number of at least 0"
    raise TorchcapsError(f"{field.name}: expected {expected}, received {value!r}")


def _is_number(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
