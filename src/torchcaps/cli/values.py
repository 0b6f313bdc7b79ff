"""Flags whose values have a syntax of their own."""

import re
import tomllib
from collections.abc import Container, Sequence
from typing import Any

from torchcaps.errors import TorchcapsError
from torchcaps.settings import is_text


def assignments(flag: str, given: Sequence[str], text_keys: Container[str] = ()) -> dict[str, Any]:
    """`KEY=VALUE` pairs. A value is read as TOML if it is TOML and its key takes no text."""
    values = {}
    for pair in given:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not key or not equals:
            raise TorchcapsError(f"{flag}: expected KEY=VALUE, received {pair!r}")
        key, value = key.replace("-", "_"), _value(text)
        values[key] = text if key in text_keys and not isinstance(value, str) else value
    return values


def model_options(models: Sequence[str | None], flag: str, given: Sequence[str]) -> dict[str, Any]:
    """`assignments` for some models' options, of which one that is text may be `none` or `007`."""
    from torchcaps.models import list_models
    from torchcaps.models.registry import model_entry

    known = [model_entry(model).options for model in list_models() if model in models]
    texts = [name for kinds in known for name, kind in kinds.items() if is_text(kind)]
    return assignments(flag, given, texts)


def _value(text: str) -> Any:
    as_toml = re.sub(r"^\.(?=\d)", "0.", text.lower())
    for candidate in (text, as_toml, f"[{as_toml}]"):
        try:
            return tomllib.loads(f"value = {candidate}")["value"]
        except tomllib.TOMLDecodeError:
            continue
    return None if as_toml == "none" else text


def image_size(text: str) -> int | tuple[int, ...]:
    """`64`, `HEIGHTxWIDTH` or `DEPTHxHEIGHTxWIDTH`."""
    if not re.fullmatch(r"[0-9]{1,9}([x×,][0-9]{1,9}){0,2}", text.strip().lower()):
        raise TorchcapsError(f"--image-size: expected a side or HEIGHTxWIDTH, received {text!r}")
    sides = tuple(map(int, re.findall("[0-9]+", text)))
    return sides if len(sides) > 1 else sides[0]


def spacing(text: str) -> float | tuple[float, ...]:
    """`1.5`, or `3,0.8,0.8` for depth, height and width."""
    try:
        sides = tuple(map(float, re.split("[x×,]", text)))
    except ValueError:
        raise TorchcapsError(f"--spacing: expected MM or MM,MM,MM, received {text!r}") from None
    return sides if len(sides) > 1 else sides[0]
