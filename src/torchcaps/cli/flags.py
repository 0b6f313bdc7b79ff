"""The flags that several commands share."""

from dataclasses import asdict, dataclass, make_dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_type_hints

from cyclopts import Group, Parameter

from torchcaps.cli import values
from torchcaps.data_options import ABOUT, DataOptions, ReadingOptions

REPEATED = Parameter(show_default=False, json_list=False)


@Parameter(name="*", group=Group("Recipe", sort_key=1))
@dataclass(frozen=True, kw_only=True)
class RecipeFlags:
    """How a network is built and trained.

    Args:
        recipe: default, long, digits, photos, paper or a TOML file.
        epochs: In place of the recipe's.
        minutes: Train for this long, in place of a number of epochs.
        batch_size: In place of the recipe's; over all processes together.
        learning_rate: In place of the recipe's.
        patience: Stop once this many epochs in a row have not improved on validation.
        settings: Any key of the recipe, as KEY=VALUE: --set augmentation.flip=true. Repeatable.
        option: An option of the model, as KEY=VALUE: --option iterations=1. Repeatable.
        backbone: A pretrained image encoder, such as facebook/dinov2-small, or its folder.
        unfreeze: Also train this many of the backbone's last blocks, at a lower rate.
    """

    recipe: str = "default"
    epochs: int | None = None
    minutes: float | None = None
    batch_size: int | None = None
    learning_rate: Annotated[float | None, Parameter(alias="--lr")] = None
    patience: int | None = None
    settings: Annotated[tuple[str, ...], REPEATED, Parameter(name="--set")] = ()
    option: Annotated[tuple[str, ...], REPEATED] = ()
    backbone: str | None = None
    unfreeze: int | None = None

    def keywords(self, *models: str | None) -> dict[str, Any]:
        keywords = asdict(self) | {"settings": values.assignments("--set", self.settings)}
        del keywords["option"]
        return keywords | {"options": values.model_options(models, "--option", self.option)}


_PARSED = {"image_size": values.image_size, "spacing": values.spacing}


def _flags(options: type[ReadingOptions]) -> type:
    """The options as a group of flags."""
    kinds = get_type_hints(options) | dict.fromkeys(_PARSED, str | None)
    flags = [
        (name, Annotated[kinds[name], Parameter(negative=ABOUT[name]["opposite"] or ())], None)
        for name in options.names()
    ]
    made = make_dataclass(options.__name__, flags, bases=(options,), frozen=True, kw_only=True)
    made.__doc__, made.__module__ = options.__doc__, __name__
    return Parameter(name="*", group=Group("Data", sort_key=2))(made)


if TYPE_CHECKING:
    DataFlags = DataOptions
    ReadingFlags = ReadingOptions
else:
    DataFlags, ReadingFlags = _flags(DataOptions), _flags(ReadingOptions)


def data_keywords(flags: DataOptions) -> dict[str, Any]:
    """The keywords of `load_data` that were given."""
    given = flags.given()
    return given | {name: parse(given[name]) for name, parse in _PARSED.items() if name in given}


@Parameter(name="*", group=Group("Machine", sort_key=3))
@dataclass(frozen=True, kw_only=True)
class MachineFlags:
    """Where and how it computes.

    Args:
        device: cpu, cuda, cuda:1, mps and so on.
        precision: float32, bfloat16 or float16.
        backend: The kernels that the layers run on.
        checkpoint_seconds: The longest time between checkpoints.
    """

    device: str = "auto"
    precision: str = "auto"
    backend: Literal["auto", "reference", "cpu", "triton"] = "auto"
    checkpoint_seconds: float = 60

    def keywords(self) -> dict[str, Any]:
        return asdict(self)


# With no flag given.
RECIPE, DATA, READING, MACHINE = RecipeFlags(), DataFlags(), ReadingFlags(), MachineFlags()
