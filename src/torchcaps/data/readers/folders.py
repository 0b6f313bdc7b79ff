"""A folder for each class."""

from collections.abc import Sequence
from pathlib import Path

from torchcaps.data import labels
from torchcaps.data.listing import images_under, split_named, warn_not_images
from torchcaps.data.parts import PictureSplit, RawSplit
from torchcaps.data.pictures import read_header, read_image
from torchcaps.data.pixels import picture_pixels
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list, warn


def picture_files(
    title: str, found: labels.Labels, files: Sequence[Path], names: Sequence[str]
) -> PictureSplit:
    """A part whose images are picture files."""
    return PictureSplit(
        title,
        found,
        names.__getitem__,
        files,
        pixels=lambda index: picture_pixels(read_image(files[index])),
        header=lambda index: read_header(files[index]),
    )


def read(root: Path, classes: Sequence[Path]) -> RawSplit:
    """The pictures anywhere under each class's folder."""
    files: list[Path] = []
    left_out: list[Path] = []
    empty = []
    for folder in classes:
        images = images_under(folder, left_out)
        files += images
        if not images:
            empty.append(folder)
    if not files:
        raise TorchcapsError(
            f"{root} has no images in its folders {format_list([f.name for f in empty])}"
        )
    warn_not_images(left_out)
    if empty:
        warn(f"these folders have no images, and so are not classes: {format_list(empty)}")

    depth = len(root.parts)
    routes = [file.parts[depth:] for file in files]
    inner = {split_named(route[1]) for route in routes if len(route) > 2}
    if len(inner - {None}) > 1:  # reading on would train on the test images
        raise TorchcapsError(
            f"{root} has its splits inside its classes; arrange it as train/CLASS and test/CLASS"
        )
    found = labels.from_names(labels.clean_name(route[0]) for route in routes)
    return picture_files(str(root), found, files, ["/".join(route) for route in routes])
