"""A folder for each class."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from torchcaps.data import labels
from torchcaps.data.kinds import NOUNS, dims_advice
from torchcaps.data.listing import images_under, plural, split_named, warn_not_images
from torchcaps.data.parts import PictureSplit, RawSplit, ReadOptions
from torchcaps.data.pictures import read_header
from torchcaps.data.readers.files import suffix
from torchcaps.data.readers.single import FileReader, first_headings
from torchcaps.data.summary import mark_used, note
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list, warn


def picture_files(
    title: str,
    found: labels.Labels,
    files: Sequence[Path],
    names: Sequence[str],
    options: ReadOptions,
) -> PictureSplit:
    """A split with a file for each picture, recording or volume."""
    headings = options.channel_names or (first_headings(files) if options.dims == 1 else ())
    read_file = FileReader(options.dims, options.shape, options.channels_last, headings)
    if options.dims != 2 and any(suffix(file) == ".npy" for file in files):
        mark_used("channels_last")
    return PictureSplit(
        title,
        found,
        names.__getitem__,
        files,
        pixels=lambda index: read_file(files[index]),
        header=lambda index: read_header(files[index]),
        noun=NOUNS[options.dims],
        channel_names=headings,
    )


def read(root: Path, classes: Sequence[Path], options: ReadOptions) -> RawSplit:
    """The pictures anywhere under each class's folder."""
    files: list[Path] = []
    left_out: list[Path] = []
    empty, kind = [], plural(options.dims)
    for folder in classes:
        images = images_under(folder, left_out, options.dims)
        files += images
        if not images:
            empty.append(folder)
    if not files:
        raise TorchcapsError(
            f"{root} has no {kind} in its folders {format_list([f.name for f in empty])}"
            + dims_advice(left_out, options.dims)
        )
    warn_not_images(left_out, options.dims)
    if empty:
        warn(f"these folders have no {kind}, and so are not classes: {format_list(empty)}")

    depth = len(root.parts)
    routes = [file.parts[depth:] for file in files]
    inner = {split_named(route[1]) for route in routes if len(route) > 2}
    if len(inner - {None}) > 1:  # reading on would train on the test images
        raise TorchcapsError(
            f"{root} has its splits inside its classes; arrange it as train/CLASS and test/CLASS"
        )
    found = labels.from_names(labels.clean_name(route[0]) for route in routes)
    if len(found.names) < len(classes) - len(empty):
        names = [labels.clean_name(folder.name) for folder in classes]
        same = [f.name for f, name in zip(classes, names, strict=True) if names.count(name) > 1]
        warn(f"{root}: folders that are spelled alike are read as one class: {format_list(same)}")
    note(f"{NOUNS[options.dims].title()}s, labelled by the names of their folders.")
    raw = picture_files(str(root), found, files, ["/".join(route) for route in routes], options)
    loose = [file for file, route in zip(files, routes, strict=True) if len(route) == 2]
    if options.group_folders and not loose:
        mark_used("group_folders")
        raw.groups = np.array([labels.clean_name(route[1]) for route in routes])
    elif len(loose) < len(files):
        if options.group_folders and not options.from_run:
            raise TorchcapsError(
                f"these {NOUNS[options.dims]}s are in no group's folder: {format_list(loose)}"
            )
        if len({route[:2] for route in routes}) > len(found.names):
            note("The folders inside a class are pooled; if they are patients, set group_folders.")
    return raw
