"""The flags that `train` and `compare` share."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter

from torchcaps.cli import values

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


@Parameter(name="*", group=Group("Data", sort_key=2))
@dataclass(frozen=True, kw_only=True)
class DataFlags:
    """How the data is read.

    Args:
        dims: 1 for signals, 2 for images (the default), 3 for volumes.
        image_size: A side or a length, HEIGHTxWIDTH, or DEPTHxHEIGHTxWIDTH.
            By default the images' own, up to 224.
        fit: How images of other proportions are resized. By default stretch; content finds the
            ink and centres it, as in MNIST.
        pixel_range: The raw values of black and white in arrays. By default measured.
        channels_last: The layout of arrays whose shape leaves it open.
        label_column: The heading of a table's labels.
        split_column: The heading of a table's splits, or of a flag that marks validation rows.
        group_column: The heading of a table's patients or objects. None lies in two splits.
        group_folders: Likewise for folders CLASS/PATIENT/.
        skip_damaged: Go on without pictures that cannot be read.
        multi_label: Whether an image has any number of labels. By default the labels decide.
    """

    dims: Literal[1, 2, 3] | None = None
    image_size: str | None = None
    fit: Literal["stretch", "crop", "pad", "content"] | None = None
    pixel_range: tuple[float, float] | None = None
    channels_last: Annotated[bool | None, Parameter(negative="--channels-first")] = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    group_folders: bool = False
    skip_damaged: bool = False
    multi_label: Annotated[bool | None, Parameter(negative="--single-label")] = None

    def keywords(self) -> dict[str, Any]:
        """Those of `load_data` that were given."""
        given = {key: v for key, v in asdict(self).items() if v != getattr(DataFlags, key)}
        if self.image_size is not None:
            given["image_size"] = values.image_size(self.image_size)
        return given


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


RECIPE, DATA, MACHINE = RecipeFlags(), DataFlags(), MachineFlags()  # With no flag given.
