"""Whether the folders in a folder are splits or classes."""

import re
from collections.abc import Sequence
from pathlib import Path

from torchcaps.data.io.dicom import is_series
from torchcaps.data.io.formats import has_input_suffix, is_input_file
from torchcaps.data.labels import clean_name
from torchcaps.data.listing import CONTAINER_WORDS, Listing, split_mentioned, split_named, words
from torchcaps.data.request import Request
from torchcaps.data.sources import idx, npz, tables
from torchcaps.messages import format_list, warn

_NO_CLASS = {"unlabeled", "unlabelled", "eval", "evaluation", "holdout", "pred", "predict"}
# Words that name a container or a further split, and hardly a class.
_GENERIC = {*CONTAINER_WORDS, *_NO_CLASS, "unknown", "extra", "dev", "prediction"}


def _named_like_splits(listing: Listing) -> list[Listing]:
    return [f for f in listing.folders if split_mentioned(f.name) and not idx.is_idx(f.path)]


def labelled_splits(listing: Listing, request: Request) -> list[Listing]:
    """The folders that mention a split, and hold more than unlabelled inputs."""
    return [folder for folder in _named_like_splits(listing) if not is_flat(folder, request)]


def splits_among_classes(folders: Sequence[Listing], request: Request) -> list[Listing]:
    """Folders such as `test` beside two or more classes. A `train` alone may be a vehicle."""
    splits: dict[Listing, str] = {}
    for folder in folders:
        own = [
            word
            for word in words(re.sub("[0-9]+$", "", folder.name))
            if word not in CONTAINER_WORDS
        ]
        is_split = len(own) == 1 and (split_named(own[0]) or own[0] in _NO_CLASS)
        if is_split and clean_name(folder.name) not in (request.class_names or ()):
            splits[folder] = own[0]
    classes = [folder.name.casefold() for folder in folders if folder not in splits]
    if any("valid" in name for name in classes):  # valid, invalid and expired
        splits = {folder: word for folder, word in splits.items() if word != "valid"}
    is_held_out = any(split_named(word) != "train" for word in splits.values())
    return list(splits) if is_held_out and len(classes) > 1 else []


def has_flat_classes(listing: Listing, request: Request) -> bool:
    """Whether two or more folders hold inputs and nothing else, and not all are splits."""
    named = _named_like_splits(listing)
    others = [folder for folder in listing.folders if folder not in named]
    are_splits = all(split_named(folder.name) for folder in listing.folders)
    return not are_splits and sum(is_flat(folder, request) for folder in others[:4] + named) >= 2


def is_flat(folder: Listing, request: Request) -> bool:
    """Whether inputs lie directly in a folder, and nothing that could label them."""
    inner, files, split = folder.folders, folder.files, split_mentioned(folder.name)
    if inner and is_series(inner[0], request.dims):  # each of these folders is one input
        inner, has_inputs = [], True
    elif split and len(inner) == 1 and _only_wraps(folder, request):
        has_inputs = is_flat(inner[0], request)
    else:
        has_inputs = any(has_input_suffix(file.name, request.dims) for file in files)
        has_inputs = has_inputs and not (split and _holds_a_set(files, request))
    if not has_inputs:
        return False
    lists = [t for t in tables.tables_among(files, request) if tables.lists_files(t, request)]
    if any(split != "test" or tables.has_labels(path, request) for path in lists):
        return False
    return len(inner) < 2 or not split


def _holds_a_set(files: Sequence[Path], request: Request) -> bool:
    """Whether files that could each be one input are rather x.npy and y.npy, or one table."""
    if request.dims == 2:
        return False
    return any(map(npz.is_label_array, files)) or sum(map(tables.is_table, files)) == 1


def _only_wraps(folder: Listing, request: Request) -> bool:
    """Whether a split's only folder is no class: `test/test`, or Tiny ImageNet's `test/images`."""
    (inner,) = folder.folders
    if inner.name == folder.name:
        return bool(split_named(folder.name))
    if split_mentioned(folder.name) == "train" or _own_words(inner):
        return False
    beside = folder.parent.folders if folder.parent else []
    training = [each.path for each in beside if split_mentioned(each.name) == "train"]
    is_class = clean_name(inner.name) in (request.class_names or ())
    return not is_class and not any((path / inner.name).is_dir() for path in training)


def _own_words(folder: Listing) -> tuple[str, ...]:
    """What is left of a folder's name without the words for splits and containers."""
    return tuple(w for w in words(folder.name) if not split_named(w) and w not in _GENERIC)


def are_classes(nested: Sequence[Listing], inner: Sequence[Listing], request: Request) -> bool:
    """Whether folders that mention a split and have subfolders are classes, as `freight train` is.

    They are splits if their names differ only in the split, or if no likely class lies beside them.
    """
    kinds = {(split_mentioned(folder.name), _own_words(folder)) for folder in nested}
    if len({own for _, own in kinds}) < len(kinds):
        return False
    if all(clean_name(folder.name) in (request.class_names or ()) for folder in inner):
        return True
    peers = [f for f in inner if not split_mentioned(f.name) and not _GENERIC & {*words(f.name)}]
    peers = [folder for folder in peers if _holds_inputs(folder, request)]
    if not peers or not all(_holds_inputs(folder, request) for folder in nested):
        return False
    if not (plain := [folder.name for folder in nested if not _own_words(folder)]):
        return True
    if request.group_folders:  # then a split has a level more than a class
        return any(is_flat(folder, request) for folder in nested[0].folders)
    is_likely = sum(not is_flat(folder, request) for folder in peers) > 1
    if is_likely and not splits_among_classes(inner, request):
        warn(
            f"{nested[0].parent}: {format_list(plain)} is taken for a class, like the folders "
            "beside it; if it is a split, name that folder itself"
        )
    return is_likely


def _holds_inputs(folder: Listing, request: Request) -> bool:
    files = (file for each in folder.walk() for file in each.files)
    return any(is_input_file(file, request.dims) for file in files)
