"""Recipes as TOML: a base, a file, the file's table for one model, then the overrides."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

from torchcaps.errors import TorchcapsError
from torchcaps.files import PathLike, read_text
from torchcaps.messages import unknown
from torchcaps.models import list_models
from torchcaps.models.config import FORMER, FROM_DATA
from torchcaps.models.registry import model_entry
from torchcaps.settings import as_table, merged, parse, prefixed
from torchcaps.training.recipe import LENGTHS, Recipe, switched_off

Table = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class RecipeSources:
    """The tables that make one model's recipe. Later ones win."""

    model: str
    record: Table | str  # See `recorded_recipe`.
    shipped: list[Table]  # From the lowest base up.
    presets: Table  # Of the lowest base, on which one of them is laid.
    own: Table  # From the user's file.
    overrides: Table

    def resolve(self, dims: int = 2, inherited: Mapping[str, Any] | None = None) -> Recipe:
        """`inherited` options, of a run to start from, win over shipped ones but not the user's."""
        defaults = [*self.shipped, {"options": inherited or {}}]
        given = [self.own, self.overrides]
        preset = preset_for([*defaults, *given], dims)
        if preset and preset in self.presets:
            of_model = model_entry(self.model).recipes.get(preset, {})
            defaults.insert(1, merged(self.presets[preset], of_model))
        settings: Table = {}
        for tables, by_user in (defaults, False), (given, True):
            for table in tables:
                settings = merged(settings | switched_off(table, by_user=by_user), table)
        found = parse(Recipe, settings)
        if any("min_learning_rate" in table for table in given):
            return found
        # A shipped floor must not raise a rate that the user set below it.
        return replace(found, min_learning_rate=min(found.min_learning_rate, found.learning_rate))


def preset_for(tables: Sequence[Mapping[str, Any]], dims: int | None) -> str | None:
    """The preset of "default" for a training that is not on images from scratch."""
    options = {key: value for table in tables for key, value in table.get("options", {}).items()}
    return "backbone" if options.get("backbone") else {1: "signals", 3: "volumes"}.get(dims or 2)


def read_recipe(recipe: PathLike, model: str, overrides: Mapping[str, Any]) -> RecipeSources:
    """Reads a shipped recipe or a file with its bases, and checks them all."""
    _check(overrides, model)
    record, own, shipped, presets = recorded_recipe(recipe), {}, list[Table](), {}
    with prefixed(f"in the recipe {recipe}"):
        base = record
        if isinstance(base, dict):
            own, base = _for_model(base, model), str(base["base"])
        while base != "none":
            content = _shipped(base)
            presets = content.pop("presets", {})
            content["models"] = {model: merged({}, model_entry(model).recipes.get(base, {}))}
            shipped.insert(0, _for_model(content, model))
            base = content["base"]
    return RecipeSources(
        model=model,
        record=record,
        shipped=shipped,
        presets=presets,
        own=own,
        overrides=dict(overrides),
    )


def recorded_recipe(recipe: PathLike) -> Table | str:
    """The content of a user's file, which may change or move; else a shipped recipe's name."""
    if not os.path.isfile(recipe):  # noqa: PTH113 (pathlib raises on a name that is too long)
        _shipped(str(recipe))  # Refuses any other name.
        return str(recipe)
    try:
        return {"base": "default", **tomllib.loads(read_text(Path(recipe)))}
    except tomllib.TOMLDecodeError as error:
        raise TorchcapsError(f"the recipe {recipe} is not valid TOML: {error}") from error


def _shipped(name: str) -> Table:
    folder = package_files(__package__) / "recipes"
    names = sorted(file.name.removesuffix(".toml") for file in folder.iterdir())
    if name not in names:
        raise TorchcapsError(f"the recipe {name!r} is neither a file nor one of {', '.join(names)}")
    return tomllib.loads((folder / f"{name}.toml").read_text(encoding="utf-8"))


def _for_model(content: Mapping[str, Any], model: str) -> Table:
    """A file's settings with its table for the model on top. Every model's table is checked."""
    common = {key: value for key, value in content.items() if key not in ("base", "models")}
    tables = as_table("models", content.get("models", {}))
    _check(common, model)
    for other, table in tables.items():
        if other not in list_models():
            raise unknown("model", other, list_models())
        _check(as_table(f"models.{other}", table), other)
    own = tables.get(model, {})
    if own.keys() & set(LENGTHS):
        common = {key: value for key, value in common.items() if key not in LENGTHS}
    return merged(common, own)


def _check(table: Mapping[str, Any], model: str) -> None:
    known = [name for name in model_entry(model).options if name not in FROM_DATA]
    recipe = parse(Recipe, table)
    if recipe.epochs and recipe.minutes:
        raise TorchcapsError("epochs and minutes both set the length of the training: give one")
    for name in recipe.options:
        if name in FROM_DATA:
            raise TorchcapsError(f"{name} comes from the data, and cannot be set as a model option")
        if name not in (*known, FORMER):
            raise unknown(f"{model} option", name, known)
