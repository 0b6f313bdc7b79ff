"""Recipes as TOML: a base, a file, the file's table for one model, then the overrides."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

from torchcaps.errors import TorchcapsError
from torchcaps.files import PathLike, read_text
from torchcaps.messages import unknown
from torchcaps.models import list_models
from torchcaps.models.config import FROM_DATA
from torchcaps.models.registry import model_entry
from torchcaps.settings import as_table, parse
from torchcaps.training.recipe import Recipe

_LENGTHS = ("epochs", "minutes")  # The later one takes the place of the other.


def read_recipe(
    recipe: PathLike,
    model: str,
    overrides: Mapping[str, Any],
    inherited: Mapping[str, Any] | None = None,
    situation: str | None = None,
) -> Recipe:
    """A shipped recipe or a file, as it applies to one model.

    `inherited` model options, of a run to start from, win over shipped ones but not the user's.
    A `situation`, "backbone", "signals" or "volumes", changes `default` and all that build on it.
    """
    _check(overrides, model)
    own = own_recipe(recipe)
    shipped = _layers(own or _shipped(str(recipe), model), model, recipe, situation)
    given = [shipped.pop(), overrides] if own else [overrides]
    settings: dict[str, Any] = {}
    for layer in [*shipped, {"options": inherited or {}}, *map(_as_given, given)]:
        # A batch size that is asked for stays, unless the same place allows smaller ones.
        settings = merged(settings, {"min_steps": 0} if "batch_size" in layer else {})
        if any(layer.get(key) is not None for key in _LENGTHS):
            settings = merged(settings, dict.fromkeys(_LENGTHS))
        settings = merged(settings, layer)
    found = parse(Recipe, settings)
    if any("min_learning_rate" in layer for layer in given):
        return found
    return replace(found, min_learning_rate=min(found.min_learning_rate, found.learning_rate))


def _as_given(layer: Mapping[str, Any]) -> Mapping[str, Any]:
    """A rate that the user gives does not follow the batch size, nor a split the amount of data."""
    if "learning_rate" in layer:
        layer = {"scale_rate": False, **layer}
    if layer.keys() & {"validation", "patience"} or layer.get("keep") == "best":
        layer = {"validation_from": 0, **layer}
    return layer


def own_recipe(recipe: PathLike) -> dict[str, Any] | None:
    """The content of a user's file, or None if there is no such file."""
    if not os.path.isfile(recipe):  # noqa: PTH113 (pathlib raises on a name that is too long)
        return None
    try:
        return {"base": "default", **tomllib.loads(read_text(Path(recipe)))}
    except tomllib.TOMLDecodeError as error:
        raise TorchcapsError(f"the recipe {recipe} is not valid TOML: {error}") from error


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


def _shipped(name: str, model: str) -> dict[str, Any]:
    folder = package_files(__package__) / "recipes"
    names = sorted(file.name.removesuffix(".toml") for file in folder.iterdir())
    if name not in names:
        raise TorchcapsError(f"the recipe {name!r} is neither a file nor one of {', '.join(names)}")
    content = tomllib.loads((folder / f"{name}.toml").read_text(encoding="utf-8"))
    return content | {"models": {model: merged({}, model_entry(model).recipes.get(name, {}))}}


def _layers(
    content: Mapping[str, Any], model: str, name: object, situation: str | None
) -> list[Mapping[str, Any]]:
    common = dict(content)
    base = str(common.pop("base", "default"))
    try:
        below = [] if base == "none" else _layers(_shipped(base, model), model, base, situation)
        situations = common.pop("situations", {}) if name == "default" else {}
        tables = as_table("models", common.pop("models", {}))
        _check(common, model)
        for other, table in tables.items():
            if other not in list_models():
                raise unknown("model", other, list_models())
            _check(as_table(f"models.{other}", table), other)
    except TorchcapsError as error:
        raise TorchcapsError(f"in the recipe {name}: {error}") from error
    own = tables.get(model, {})
    if own.keys() & set(_LENGTHS):
        common = {key: value for key, value in common.items() if key not in _LENGTHS}
    layers = [*below, merged(common, own)]
    if situation and situation in situations:
        layers.append(merged(situations[situation], model_entry(model).recipes.get(situation, {})))
    return layers


def _check(table: Mapping[str, Any], model: str) -> None:
    known = [name for name in model_entry(model).options if name not in FROM_DATA]
    recipe = parse(Recipe, table)
    if recipe.epochs and recipe.minutes:
        raise TorchcapsError("epochs and minutes both set the length of the training: give one")
    for name in recipe.options:
        if name in FROM_DATA:
            raise TorchcapsError(f"{name} comes from the data, and cannot be set as a model option")
        if name not in known:
            raise unknown(f"{model} option", name, known)


def flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The inverse of `merged`: tables become keys such as `a.b`."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= (
            flattened(value, f"{prefix}{key}.")
            if isinstance(value, dict)
            else {prefix + key: value}
        )
    return flat
