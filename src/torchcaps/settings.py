"""Tables of settings from Python, JSON, TOML or the command line, checked against annotations."""

import json
import math
import numbers
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from torchcaps.errors import TorchcapsError
from torchcaps.messages import unknown

_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}
_Table = TypeVar("_Table")

# `Annotated` carries the bounds of a number, or of each number in a tuple.
Count = Annotated[int, ("at_least", 1)]
CountOrZero = Annotated[int, ("at_least", 0)]
Amount = Annotated[float, ("at_least", 0)]
Positive = Annotated[float, ("above", 0)]
Share = Annotated[float, ("at_least", 0), ("at_most", 1)]
ShareBelowOne = Annotated[float, ("at_least", 0), ("below", 1)]


def parse(kind: type[_Table], table: object, prefix: str = "") -> _Table:
    """A table as a dataclass, with every key known and every value checked."""
    known = {entry.name: entry.type for entry in fields(kind)}  # type: ignore[arg-type]
    values = {}
    for key, value in as_table(prefix.rstrip("."), table).items():
        if key not in known:
            raise unknown("key", f"{prefix}{key}", [prefix + name for name in known])
        values[key] = checked(prefix + key, known[key], value)
    return kind(**values)


def as_table(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TorchcapsError(f"{name}: expected a table, received {value!r}")
    return dict(value)


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """`over` laid on `under`, table by table. A key `a.b` stands for `b` in the table `a`."""
    result = dict(under)
    for key, value in over.items():
        name, dot, rest = str(key).partition(".")
        value = {rest: value} if dot else value
        if isinstance(value, Mapping):
            below = result.get(name)
            value = merged(below if isinstance(below, Mapping) else {}, value)
        result[name] = value
    return result


def flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The inverse of `merged`: tables become keys such as `a.b`."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        is_table = isinstance(value, dict)
        flat |= flattened(value, f"{prefix}{key}.") if is_table else {prefix + key: value}
    return flat


def without_none(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value is not None}


def as_json(value: Any) -> Any:
    """The value as it comes back from a record: tuples as lists, NumPy's numbers as Python's."""
    return json.loads(json.dumps(value, default=lambda x: getattr(x, "tolist", x.__repr__)()))


@contextmanager
def prefixed(context: str) -> Iterator[None]:
    """Says where a mistake lies, before the message of its error."""
    try:
        yield
    except TorchcapsError as error:
        raise TorchcapsError(f"{context}: {error}") from error


def checked(name: str, kind: Any, value: Any, **bounds: float) -> Any:
    """The value as the plain type that `kind` names. A type that is not plain passes unchecked."""
    origin, members = get_origin(kind) or kind, get_args(kind)
    if origin is Annotated:
        given: dict[str, float] = dict(each for each in members[1:] if isinstance(each, tuple))
        return checked(name, members[0], value, **(given | bounds))
    if origin in (Union, UnionType):
        return _first_fitting(name, members, value, bounds)
    if isinstance(origin, type) and is_dataclass(origin):
        return parse(origin, value, f"{name}.")
    if origin is dict:
        return as_table(name, value)
    if origin in (tuple, list, Sequence):
        return _entries(name, origin, members, value, bounds)
    if origin in (int, float):
        return _number(name, origin, value, bounds)
    if origin is Literal:
        valid, expected = value in members, f"one of {', '.join(map(str, members))}"
    elif origin in (bool, str):
        valid, expected = isinstance(value, origin), "text" if origin is str else "true or false"
    else:
        return value
    if not valid:
        raise TorchcapsError(f"{name}: expected {expected}, received {value!r}")
    return value


def is_text(kind: Any) -> bool:
    """Whether every value of the type is a string."""
    choices = get_args(kind) if get_origin(kind) is Literal else ()
    return kind is str or (bool(choices) and all(isinstance(each, str) for each in choices))


def _first_fitting(name: str, kinds: Sequence[Any], value: Any, bounds: dict[str, float]) -> Any:
    if value is None and NoneType in kinds:
        return None
    errors = []
    for kind in (kind for kind in kinds if kind is not NoneType):
        try:
            return checked(name, kind, value, **bounds)
        except TorchcapsError as error:
            errors.append(error)
    raise errors[0]


def _entries(
    name: str, origin: Any, kinds: Sequence[Any], value: Any, bounds: dict[str, float]
) -> Any:
    fixed = origin is tuple and bool(kinds) and kinds[-1] is not ...
    is_row = isinstance(value, Sequence) and not isinstance(value, str)
    if not fixed and not is_row and value is not None:
        value = [value]  # As the command line gives a list of one.
    elif not is_row or (fixed and len(value) != len(kinds)):
        count = len(kinds) if fixed else "a list of"
        raise TorchcapsError(f"{name}: expected {count} values, received {value!r}")
    each = kinds if fixed else [kinds[0] if kinds else Any] * len(value)
    entries = [checked(name, *pair, **bounds) for pair in zip(each, value, strict=True)]
    return entries if origin is list else tuple(entries)


def _number(name: str, kind: type, value: Any, bounds: dict[str, float]) -> Any:
    if (
        isinstance(value, numbers.Integral if kind is int else numbers.Real)
        and not isinstance(value, bool)
        and all(_BOUNDS[bound](value, limit) for bound, limit in bounds.items())
        and abs(value) < math.inf  # type: ignore[operator]
    ):
        return kind(value)
    limits = " and ".join(f"{bound.replace('_', ' ')} {limit}" for bound, limit in bounds.items())
    expected = "a whole number" if kind is int else "a number"
    expected += f" that is {limits}" if limits else ""
    raise TorchcapsError(f"{name}: expected {expected}, received {value!r}")
