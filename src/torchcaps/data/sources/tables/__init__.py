"""CSV and TSV files, and which of a folder's tables are data."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from torchcaps.data.io.streams import unpacked
from torchcaps.data.listing import split_mentioned, split_named, suffix, ucr_split, words
from torchcaps.data.manifest import Manifests, with_notes
from torchcaps.data.request import Request
from torchcaps.data.sources.layouts import read_splits
from torchcaps.data.sources.tables import reading
from torchcaps.data.sources.tables.beside import consult as consult
from torchcaps.data.sources.tables.beside import only_describes as only_describes
from torchcaps.data.sources.tables.reading import lists_files as lists_files
from torchcaps.data.sources.tables.reading import read_unlabelled as read_unlabelled
from torchcaps.data.sources.tables.sheet import Sheet
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list, warn

_MAX_TABLES = 4


def is_table(path: Path) -> bool:
    """Whether a file is named like a table."""
    return suffix(path) in (".csv", ".tsv", ".tab")


def tables_among(files: Sequence[Path], request: Request) -> list[Path]:
    """The files that may be a set's tables. Of many, with signals, most are single recordings."""
    found = list(filter(is_table, files))
    if request.dims != 1:
        return found
    if len(found) <= _MAX_TABLES:
        return found or [path for path in files if ucr_split(path.name)]
    return list(filter(_is_of_a_set, found))


def _is_of_a_set(path: Path) -> bool:
    stem = path.name.partition(".")[0]
    if ucr_split(path.name) or split_named(stem) or "labels" in words(stem):
        return True
    with suppress(TorchcapsError), unpacked(path) as file:
        start = file.read(4096).replace(b"\0", b"").lower()
        return len(re.findall(rb"\.(csv|tsv|tab|txt|npy)\b", start)) > 1
    return False


def _announced(paths: Sequence[Path]) -> list[Path]:
    """The tables whose names say that they are a split, or the labels."""
    paths = [path for path in paths if "submission" not in path.name.casefold()]
    splits = [path for path in paths if split_mentioned(path.name)]
    if any(split_mentioned(path.name) == "train" for path in splits):
        return splits
    return [p for p in paths if p in splits or {"label", "labels"} & set(words(p.name))]


def overrides_folders(path: Path, folders: Sequence[Path], request: Request) -> bool:
    """Whether a table labels the files, though these folders could."""
    if not lists_files(path, request):
        return False
    if reading.has_file_endings(sheet := Sheet(path, reading.bare(request))):
        return True
    splits = {split_mentioned(folder.name) for folder in folders}
    names = {folder.name for folder in folders if not split_mentioned(folder.name)}
    repeats = len(names) > 1 and all(names.intersection(cells) for cells in sheet.sample)
    return not repeats and (split_mentioned(path.name) or "train") not in splits


def labelling(files: Sequence[Path], request: Request, folders: Sequence[Path] = ()) -> list[Path]:
    """The tables that label files, by their names or as asked, though `folders` lie beside them."""
    paths = [p for p in tables_among(files, request) if "submission" not in p.name.casefold()]
    announced = _announced(paths)
    chosen = announced if any(overrides_folders(p, folders, request) for p in announced) else []
    wanted = request.label_column or request.split_column or request.group_column
    if wanted is None or any(_has_column(path, wanted, request) for path in chosen):
        return chosen
    listing = [path for path in paths if lists_files(path, request)]
    having = [path for path in listing if _has_column(path, wanted, request)]
    # A table that lacks the column gives the error that lists its columns.
    return having or chosen or ([] if request.from_run else listing[:1])


def _has_column(path: Path, name: str, request: Request) -> bool:
    with suppress(TorchcapsError):
        return bool(
            reading.open_sheet(path, replace(request, label_column=name)).columns(str(name))
        )
    return False


def has_labels(path: Path, request: Request) -> bool:
    """Whether a test table has a column of labels, with something in it."""
    sheet = reading.open_sheet(path, replace(request, from_run=True))
    if request.label_column is not None and sheet.headings:
        is_there = _has_column(path, request.label_column, request)
        return is_there and any(map(sheet.values, sheet.label_columns()))
    return any(map(sheet.values, reading.kind_of(sheet).label_columns))


def unused_note(paths: Sequence[Path]) -> tuple[str, ...]:
    """The sentence on tables that were passed over, if any were."""
    return (f"Tables not used: {format_list([path.name for path in paths])}.",) if paths else ()


def read_file(path: Path, request: Request) -> Manifests:
    """A table's splits: one, unless a column names them."""
    return _unless_empty(reading.read_table(path, request))


def read_folder(paths: Sequence[Path], request: Request, *, by_name: bool = False) -> Manifests:
    """A folder's tables, split by their names; a single one only with `by_name`."""
    chosen = _announced(paths) or list(paths)
    notes = unused_note([path for path in paths if path not in chosen])
    if len(chosen) == 1 and not by_name:
        return with_notes(read_file(chosen[0], request), *notes)
    for path in [path for path in chosen if split_mentioned(path.name) == "test"]:
        if not has_labels(path, request):
            warn(f"{path} has no labels, so there is no test split")
            chosen.remove(path)
    found = read_splits(chosen, partial(reading.read_table, order=[]), request)
    return with_notes(_unless_empty(found), *notes)


def _unless_empty(found: Manifests) -> Manifests:
    if found and not any(map(len, found.values())):
        causes = [cause for each in found.values() for cause in each.missing]
        raise TorchcapsError("; ".join(causes[:3]) + f"; in all, {len(causes):,} files are missing")
    return found
