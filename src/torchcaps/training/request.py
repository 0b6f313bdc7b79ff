"""What a training is asked to do, checked before any data is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchcaps.checkpoint.record import read_record
from torchcaps.checkpoint.shipped import SHIPPED
from torchcaps.data import Data, load_data
from torchcaps.data.groups import separated
from torchcaps.errors import TorchcapsError
from torchcaps.files import PathLike
from torchcaps.models.registry import default_model
from torchcaps.settings import CountOrZero, as_json, checked
from torchcaps.training.finetuning import InitialWeights
from torchcaps.training.options import TrainingOptions
from torchcaps.training.recipe_files import RecipeSources, preset_for, read_recipe


@dataclass(frozen=True)
class Request:
    """The sources of the recipe, which name the model; the seed; and any weights to start from."""

    recipe: RecipeSources
    seed: int
    initial: InitialWeights | None = None

    def record(self) -> dict[str, Any]:
        """What a command must repeat to resume the run."""
        asked = {"model": self.recipe.model, "recipe": self.recipe.record, "seed": self.seed}
        init = self.initial and self.initial.fingerprint()
        return as_json(asked | self.recipe.overrides | {"init": init})

    def load_data(self, source: Any, options: Mapping[str, Any]) -> Data:
        if self.initial is not None:
            return separated(self.initial.load_data(source, options))
        return separated(load_data(source, **options))


def make_request(
    model: str | None,
    data: Any,
    options: TrainingOptions,
    *,
    folder: Path,
    seed: int,
    init: PathLike | None,
) -> Request:
    seed, overrides = checked("seed", CountOrZero, seed), options.overrides()
    initial = None if init is None else InitialWeights(read_record(init))
    if not isinstance(model, str | None):
        raise TorchcapsError(
            f"model: expected a name such as 'capsnet', received a {type(model).__name__}. A "
            "module of your own gets one from torchcaps.register_model. To start from a model's "
            "weights, `save` it and pass the folder as `init`."
        )
    if model in SHIPPED:
        raise TorchcapsError(f"{model} names trained weights: start from them with --init {model}")
    if initial is not None:
        if model not in (None, initial.run.model):
            raise TorchcapsError(f"{initial.run.path} holds a {initial.run.model}, not a {model}")
        if folder.resolve() == initial.run.path.resolve():
            raise TorchcapsError(f"{folder} is the run to start from: choose another --out")
        model = initial.run.model
    elif model is None:
        dims = (
            data.preprocessing.dims if isinstance(data, Data) else options.data_options.get("dims")
        )
        model = default_model(preset_for([overrides], dims))
    return Request(read_recipe(options.recipe, model, overrides), seed, initial)
