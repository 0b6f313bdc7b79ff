"""The options for reading data. Every command and function takes them from here.

This file imports no torch, so that `--help` stays fast.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

from torchcaps.messages import unknown


def _option(*, opposite: str | None = None, applies_to: str | None = None) -> Any:
    """An option, with the flag that says no, and the only sources that have a use for it."""
    return field(default=None, metadata={"opposite": opposite, "applies_to": applies_to})


_TABLES = "tables, and no table is read here"


@dataclass(frozen=True, kw_only=True)
class ReadingOptions:
    """How a source is read. A run records these, and other data may need others.

    Args:
        channels_last: The layout of arrays whose shape leaves it open.
        label_column: The heading of a table's labels, or its number from 1.
        split_column: The heading of a table's splits, or of a flag that marks validation rows.
        group_column: The heading of a table's patients or objects. None lies in two splits.
        group_folders: The folders inside each class's folder are such groups.
        groups: Whether to keep the patients that the data states, and copies, in one split.
        pattern: Which files are inputs, such as `'*.bmp'`. By default all of a known format.
        channels: The columns of a recording to read, with commas between them: names, a wildcard
            such as `'acc_*'`, or numbers from 1.
        skip_rows: How many rows to pass over at the top of a table, or of each listed recording.
        skip_damaged: Go on, with a warning, without files that cannot be read.
    """

    channels_last: bool | None = _option(
        opposite="--channels-first",
        applies_to="arrays and tables of pixels, whose layout may be open",
    )
    label_column: str | None = _option(applies_to=_TABLES)
    split_column: str | None = _option(applies_to=_TABLES)
    group_column: str | None = _option(applies_to=_TABLES)
    group_folders: bool | None = _option(
        opposite="--no-group-folders",
        applies_to="pictures in folders CLASS/GROUP, labelled by those folders",
    )
    groups: bool | None = _option(opposite="--no-groups")
    pattern: str | None = _option()
    channels: str | None = _option()
    skip_rows: int | None = _option()
    skip_damaged: bool | None = _option(opposite="--no-skip-damaged")

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """From a function's further keywords, each of which must be an option."""
        for name in keywords:
            if name not in cls.names():
                raise unknown("keyword", name, cls.names())
        return cls(**keywords)

    @classmethod
    def names(cls) -> list[str]:
        """Those of all the options."""
        return [each.name for each in fields(cls)]

    def given(self) -> dict[str, Any]:
        """The options that are set."""
        return {name: value for name in self.names() if (value := getattr(self, name)) is not None}


@dataclass(frozen=True, kw_only=True)
class DataOptions(ReadingOptions):
    """The keywords of `load_data`: the `ReadingOptions`, and what a model makes of the inputs.

    Args:
        dims: 1 for signals, 2 for images (the default), 3 for volumes. It is never guessed.
        image_size: A side or a length; or height and width, after any depth. By default that of
            the training images, up to 224 a side. It also shapes rows of pixels.
        fit: How inputs of other proportions are resized. By default stretch; content finds the
            ink and centres it, as in MNIST.
        pixel_range: The raw values of black and white in arrays. By default measured.
        spacing: The millimetres of a voxel, as one number or as depth, height and width.
        intensity: Whether volumes share one scale (set), or each has its own (case).
        multi_label: Whether an input has any number of labels. By default the labels decide.
    """

    dims: Literal[1, 2, 3] | None = _option()
    image_size: int | tuple[int, ...] | None = _option()
    fit: Literal["stretch", "crop", "pad", "content"] | None = _option()
    pixel_range: tuple[float, float] | None = _option(
        applies_to="raw arrays, tables of pixels and pictures of more than 8 bits"
    )
    spacing: float | tuple[float, ...] | None = _option()
    intensity: Literal["set", "case"] | None = _option()
    multi_label: bool | None = _option(opposite="--single-label")


ABOUT = {each.name: each.metadata for each in fields(DataOptions)}


def as_flags(options: Mapping[str, Any]) -> str:
    """Options as they are given on the command line."""

    def flag(name: str, value: Any) -> str:
        if value is False:
            return str(ABOUT[name]["opposite"])
        return f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")

    return " ".join(flag(*pair) for pair in options.items())
