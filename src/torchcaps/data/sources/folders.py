"""Folders of classes, folders of splits, and the tables that label the files in folders."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from torchcaps.data import labels
from torchcaps.data.io.finding import inputs_under, matching, warn_left_out
from torchcaps.data.io.formats import dims_advice, is_input_file
from torchcaps.data.listing import Listing, split_mentioned, split_named, suffix
from torchcaps.data.manifest import Manifest, Manifests, StatedGroups, with_notes
from torchcaps.data.request import Request
from torchcaps.data.sources import folder_roles, idx, layouts, tables
from torchcaps.data.sources.layouts import read_listing, read_splits, register_layout, warn_unused
from torchcaps.data.sources.masks import Route, masks_among
from torchcaps.data.sources.patients import inner_folders
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list, warn

_SETS_OF_ARRAYS = (".npz", ".npy", ".mat", ".bin")


@register_layout(rank=layouts.TABLE_OF_LABELS)
def table_of_labels(listing: Listing, request: Request) -> Manifests | None:
    """A table; or a folder's tables of labels, and the folders of any splits that they lack."""
    if listing.is_file:
        is_table = tables.is_table(listing.path) or suffix(listing.path) == ".txt"
        return tables.read_file(listing.path, request) if is_table else None
    sheets = tables.tables_among(listing.files, request)
    splits = folder_roles.labelled_splits(listing, request) if sheets else []
    named = [folder for folder in listing.folders if split_mentioned(folder.name)]
    rivals = [folder.path for folder in listing.folders if folder in splits or folder not in named]
    if not (chosen := tables.labelling(sheets, request, rivals)):
        return None
    covered = {split_mentioned(path.name) or "train" for path in chosen}
    lacking = [folder for folder in splits if split_mentioned(folder.name) not in covered]
    if "train" in covered:  # its rows may lead into any folder that has no table of its own
        lacking = [folder for folder in lacking if tables.labelling(folder.files, request)]
    is_partial = "train" not in covered and bool(lacking)
    found = read_splits(lacking if is_partial else [], read_listing, request)
    later = layouts.informed(request, found)
    found = tables.read_folder(chosen, later, by_name=is_partial) | found
    lacking = [folder for folder in lacking if split_mentioned(folder.name) not in found]
    found = read_splits(lacking, read_listing, request, found)
    if unread := [folder.name for folder in named if split_mentioned(folder.name) not in found]:
        note = f"No split is made of {format_list(unread)}: only files in a table are read."
        found = with_notes(found, note)
    # With signals, the other tables are the recordings.
    unused = [path for path in sheets if path not in chosen and request.dims != 1]
    return with_notes(found, *tables.unused_note(unused))


@register_layout(rank=layouts.CLEAR_FOLDERS)
def clear_folders(listing: Listing, request: Request) -> Manifests | None:
    """A folder for each split, or two or more folders that are plainly classes."""
    splits = folder_roles.labelled_splits(listing, request)
    if splits and not folder_roles.are_classes(splits, listing.folders, request):
        others = [folder for folder in listing.folders if folder not in splits]
        found, loose = _with_tables(listing, read_splits(splits, read_listing, request), request)
        warn_unused(listing, [*loose, *others], "labelled splits")
        return found
    has_classes = splits or folder_roles.has_flat_classes(listing, request)
    return any_folders(listing, request) if has_classes else None


@register_layout(rank=layouts.TABLES)
def tables_of_cases(listing: Listing, request: Request) -> Manifests | None:
    """Any tables in a folder, split by their names."""
    sheets = tables.tables_among(listing.files, request)
    if len(listing.folders) > 1 and all(tables.only_describes(path, request) for path in sheets):
        return None  # then the folders give the labels
    return tables.read_folder(sheets, request) if sheets else None


@register_layout(rank=layouts.ANY_FOLDERS)
def any_folders(listing: Listing, request: Request) -> Manifests | None:
    """A folder for each class; or one folder around the data, as unpacking an archive leaves it."""
    inner = listing.folders
    if all(split_named(folder.name) for folder in inner):
        return None
    is_class = labels.clean_name(inner[0].name) in (request.class_names or ())
    if len(inner) == 1 and not is_class and not folder_roles.is_flat(inner[0], request):
        found = read_listing(inner[0], request)
    else:
        found = {"train": _class_folders(listing, request)}
    found, loose = _with_tables(listing, found, request)
    warn_unused(listing, loose, "folders of classes")
    return found


def _with_tables(
    listing: Listing, found: Manifests, request: Request
) -> tuple[Manifests, list[Path]]:
    """The folders' cases in the light of the tables beside them, and the data that is not used."""
    loose = _loose_data(listing, request)
    for path in tables.tables_among(listing.files, request):
        if "submission" not in path.name.casefold() and (
            grouped := tables.consult(path, found, request)
        ):
            found = grouped
            loose.remove(path)
    return found, loose


def _loose_data(listing: Listing, request: Request) -> list[Path]:
    """The files beside the folders that could be data too."""
    sheets = tables.tables_among(listing.files, request)
    return [
        file
        for file in listing.files
        if file in sheets
        or suffix(file) in _SETS_OF_ARRAYS
        or idx.is_idx(file)
        or is_input_file(file, request.dims)
    ]


def _class_folders(root: Listing, request: Request) -> Manifest:
    """The inputs anywhere under each class's folder."""
    left_out: list[Path] = []
    splits = folder_roles.splits_among_classes(root.folders, request)
    warn_unused(root, splits, "folders of classes")
    by_folder = {
        f: inputs_under(f, request.dims, left_out) for f in root.folders if f not in splits
    }
    files = [file for inputs in by_folder.values() for file in inputs]
    empty, kind = [folder for folder, inputs in by_folder.items() if not inputs], f"{request.noun}s"
    if not files:
        raise TorchcapsError(
            f"{root} has no {kind} in its folders {format_list([f.name for f in empty])}"
            + dims_advice(left_out, request.dims)
        )
    warn_left_out(left_out, request.dims)
    if empty:
        warn(f"these folders have no {kind}, and so are not classes: {format_list(empty)}")

    depth = len(root.path.parts)
    by_route = {file.parts[depth:]: file for file in matching(files, request.pattern, root)}
    routes = _without_masks(root, list(by_route), request)
    if unlabelled := [route[0] for route in routes if len(route) == 1]:
        raise TorchcapsError(
            f"{root} has folders of slices ({format_list(unlabelled)}), but no labels; put them "
            "into a folder for each class, or list them with their labels in a table"
        )
    inner = {split_named(route[1]) for route in routes if len(route) > 2}
    if len(inner - {None}) > 1:  # reading on would train on the test images
        raise TorchcapsError(
            f"{root} has its splits inside its classes; arrange it as train/CLASS and test/CLASS"
        )
    found = labels.from_names(labels.clean_name(route[0]) for route in routes)
    folders = dict.fromkeys(route[0] for route in routes)
    if len(found.names) < len(folders):
        names = list(map(labels.clean_name, folders))
        same = [f for f, name in zip(folders, names, strict=True) if names.count(name) > 1]
        warn(f"{root}: folders that are spelled alike are read as one class: {format_list(same)}")
    groups, stated = _groups(routes, request)
    return Manifest(
        title=str(root),
        inputs=[by_route[route] for route in routes],
        labels=found,
        groups=groups,
        stated_groups=stated,
        name=lambda index: "/".join(routes[index]),
        notes=(f"{kind.title()}, labelled by the names of their folders.",),
        used_options=frozenset([] if groups is None or stated else ["group_folders"]),
    )


def _without_masks(root: Listing, routes: list[Route], request: Request) -> list[Route]:
    """The routes of the inputs themselves, if classes are left without the masks."""
    if not (masks := masks_among(routes, request.dims)):
        return routes
    kept = [route for route in routes if route not in masks]
    before, after = ({labels.clean_name(route[0]) for route in each} for each in (routes, kept))
    is_known = before <= set(request.class_names or ())
    if is_known and after != before:  # a run's class stays, whatever its name
        return routes
    shown = format_list(["/".join(route) for route in routes if route in masks])
    # With one mask directly in each folder, the folders are patients.
    owners = sorted(labels.clean_name(route[0]) for route in masks if len(route) == 2)
    if not is_known and (len(after) < min(len(before), 2) or owners == sorted(before)):
        raise TorchcapsError(
            f"{root} has {request.noun}s and their masks ({shown}), but no classes; "
            "put them into a folder for each class, or list them with their labels in a table"
        )
    warn(f"of {root}, the masks are left out (rename any that is none): {shown}")
    return kept


def _groups(
    routes: Sequence[Route], request: Request
) -> tuple[np.ndarray | None, StatedGroups | None]:
    """The folders inside the classes: as asked, or as possible patients."""
    loose = ["/".join(route) for route in routes if len(route) == 2]
    if len(loose) == len(routes) or request.group_folders is False:
        return None, None
    if not request.group_folders:
        return inner_folders(routes)
    if loose and not request.from_run:
        raise TorchcapsError(
            f"these {request.noun}s are in no group's folder: {format_list(loose)}"
        )
    return None if loose else np.array([labels.clean_name(route[1]) for route in routes]), None
