"""The rows of a comparison: what each trains, and what is made equal among them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import torch

from torchcaps.comparison.design import Trial
from torchcaps.devices import fork_rng
from torchcaps.errors import TorchcapsError
from torchcaps.files import PathLike
from torchcaps.messages import unknown
from torchcaps.models.config import FROM_DATA
from torchcaps.models.registry import model_entry
from torchcaps.ops.backends import Backend
from torchcaps.settings import as_json, as_table, flattened, merged, prefixed
from torchcaps.training.plan import Plan, make_plan, with_room_for_every_class
from torchcaps.training.recipe import LENGTHS, Recipe
from torchcaps.training.recipe_files import RecipeSources, read_recipe
from torchcaps.training.request import Request

_VALIDATION = ("validation", "validation_limit", "validation_from")
_OF_DATA = ("image_size", "fit")  # The keywords of `load_data` that leave the cases as they are.


class Row(NamedTuple):
    """A network to compare.

    Attributes:
        model: One of `torchcaps.models.list_models()`.
        settings: Its options, keys of the recipe, `recipe` itself, `image_size` or `fit`. They win
            over `compare`'s.
        name: What the table calls it. By default the model and these settings.

    Examples:
        >>> Row("capsnet", {"iterations": 1, "augmentation.flip": True}).model
        'capsnet'
    """

    model: str
    settings: Mapping[str, Any] | None = None
    name: str | None = None


@dataclass(frozen=True)
class ResolvedRow:
    """A row with everything that `train` is given for it."""

    name: str
    model: str
    recipe: PathLike
    sources: RecipeSources
    data_options: dict[str, Any]
    has_own_length: bool

    @property
    def settings(self) -> dict[str, Any]:
        """As a recipe has them, with the model's under "options"."""
        return self.sources.overrides

    @property
    def record(self) -> dict[str, Any]:
        """All that its runs depend on, beyond what the rows share."""
        row = {"model": self.model, "recipe": self.sources.record, "settings": self.settings}
        return as_json(row | {"data": self.data_options})

    def plan(self, trial: Trial, backend: Backend) -> Plan:
        """Makes every choice that `train` will, so that any mistake shows now."""
        with prefixed(f"in the row {self.name}"), fork_rng(torch.device("cpu")):
            return make_plan(Request(self.sources, trial.seed), trial.data, backend)

    def given(self, equal: Mapping[str, Any]) -> "ResolvedRow":
        """The row with what `equal_settings` chose."""
        kept = {k: v for k, v in equal.items() if not (self.has_own_length and k in LENGTHS)}
        return replace(self, sources=replace(self.sources, overrides=self.settings | kept))


def resolve_rows(models: Any, recipe: PathLike, shared: Mapping[str, Any]) -> list[ResolvedRow]:
    """Lays each row's settings on the shared ones, and gives options to the models with them."""
    if isinstance(models, str | Row) or not isinstance(models, Sequence) or not models:
        raise TorchcapsError(f"models: expected a list of names or rows, received {models!r}")
    rows = [_as_row(each) for each in models]
    known = {option for row in rows for option in model_entry(row.model).options}
    for option in as_table("options", shared.get("options", {})):
        if option not in known:
            raise TorchcapsError(f"none of the models has the option {option!r}")
    found = [_resolve(row, recipe, shared) for row in rows]
    for place, each in enumerate(found):
        if each.name in (earlier.name for earlier in found[:place]):
            raise TorchcapsError(f"the row {each.name} is given twice: --seeds repeats every row")
    return found


def _as_row(given: Any) -> Row:
    if isinstance(given, str) and ":" not in given:
        return Row(given)
    if isinstance(given, tuple | list) and 0 < len(given) <= 3 and isinstance(given[0], str):
        return Row(*given)
    raise TorchcapsError(
        f'models: expected a name, or a pair such as ("capsnet", {{"iterations": 1}}), '
        f"received {given!r}"
    )


def _resolve(row: Row, recipe: PathLike, shared: Mapping[str, Any]) -> ResolvedRow:
    given = as_table(f"the settings of {row.model}", row.settings or {})
    pairs = ",".join(f"{key}={value}" for key, value in flattened(given).items())
    name = row.name or (f"{row.model}:{pairs}" if pairs else row.model)
    options, keys = model_entry(row.model).options, [each.name for each in fields(Recipe)]
    own: dict[str, Any] = {}
    reading = {key: given.pop(key) for key in _OF_DATA if key in given and key not in options}
    with prefixed(f"in the row {name}"):
        for key, value in given.items():
            if key in options:
                own = merged(own, {"options": {key: value}})
            elif key == "recipe":
                recipe = str(value)
            elif key in _VALIDATION:
                raise TorchcapsError(f"all rows have the same splits: give {key} with --set")
            elif str(key).partition(".")[0] in keys:
                own = merged(own, {key: value})
            else:
                known = [option for option in options if option not in FROM_DATA]
                raise unknown("key", str(key), [*known, "recipe", *_OF_DATA, *keys])
        has_length = any(own.get(key) is not None for key in LENGTHS)
        under = {k: v for k, v in shared.items() if not (has_length and k in LENGTHS)}
        under["options"] = {k: v for k, v in shared.get("options", {}).items() if k in options}
        sources = read_recipe(recipe, row.model, merged(under, own))
    return ResolvedRow(name, row.model, recipe, sources, reading, has_length)


def equal_settings(
    rows: Sequence[ResolvedRow], trials: Sequence[Trial], backend: Backend
) -> dict[str, Any]:
    """Settings for all rows, whose recipes may differ in them. `trials` has one for each row.

    They are the largest validation split and the longest length, so that no row is cut short.
    """
    equal, data = {}, trials[0].data
    if data.validation is None:
        asked = [row.sources.resolve(data.preprocessing.dims) for row in rows]
        wanting = [each for each in asked if each.validation_from <= len(data.train or ())]
        largest = max(wanting or asked, key=lambda recipe: recipe.validation)
        if data.grouping != "named" and "validation_limit" not in rows[0].sources.overrides:
            largest = with_room_for_every_class(largest, data)
        equal = {key: getattr(largest, key) for key in _VALIDATION}
    fitted = [
        (row, row.given(equal).plan(trial, backend).recipe)
        for row, trial in zip(rows, trials, strict=True)
    ]
    recipes = [recipe for row, recipe in fitted if not row.has_own_length]
    units = {"minutes" if recipe.minutes else "epochs" for recipe in recipes}
    if len(units) > 1:
        raise TorchcapsError("the rows' recipes mix epochs and minutes: give --epochs or --minutes")
    return equal | {unit: max(getattr(recipe, unit) for recipe in recipes) for unit in units}
