"""CSV and TSV files: which kind each is, and which of a folder's tables are data."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from torchcaps.data.kinds import NOUNS
from torchcaps.data.listing import split_mentioned, split_named, ucr_split, words
from torchcaps.data.parts import RawSplits, ReadOptions
from torchcaps.data.readers.files import add_split, by_split, suffix, unpacked
from torchcaps.data.readers.table import file_list, pixel_rows
from torchcaps.data.readers.table.locating import Locator
from torchcaps.data.readers.table.sheet import Sheet, is_mostly_numbers
from torchcaps.data.readers.table.signal_rows import SignalRows, has_a_sample_in_each_row
from torchcaps.data.summary import note
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list, warn

_MAX_TABLES = 4
_MAX_CLASS_COLUMNS = 15  # more numbered columns, and no file endings, are taken for pixels


def is_table(path: Path) -> bool:
    """Whether a file is named like a table."""
    return suffix(path) in (".csv", ".tsv", ".tab")


def tables_among(files: Sequence[Path], options: ReadOptions) -> list[Path]:
    """The files that may be a set's tables. Of many, with signals, most are single recordings."""
    found = list(filter(is_table, files))
    if options.dims != 1:
        return found
    if len(found) <= _MAX_TABLES:
        return found or [path for path in files if ucr_split(path.name)]
    return [path for path in found if _is_named_for_a_set(path) or _starts_with_files(path)]


def _is_named_for_a_set(path: Path) -> bool:
    stem = path.name.partition(".")[0]
    return bool(ucr_split(path.name) or split_named(stem) or "labels" in words(stem))


def _starts_with_files(path: Path) -> bool:
    try:
        with unpacked(path) as file:
            start = file.read(4096).replace(b"\0", b"").lower()
    except TorchcapsError:
        return False
    return len(re.findall(rb"\.(csv|tsv|tab|txt|npy)\b", start)) > 1


def _names_pictures(sheet: Sheet) -> bool:
    return any(sheet.names_file(cell) for cells in sheet.sample[:10] for cell in cells)


def _holds_pixels(sheet: Sheet) -> bool:
    if not any(map(is_mostly_numbers, sheet.sample[:10])):
        return False
    worded = sum(not any(map(str.isdigit, heading)) for heading in sheet.headings)
    if sheet.width - worded > _MAX_CLASS_COLUMNS and not _names_pictures(sheet):
        return True
    return file_list.file_column(sheet) is None or (
        not _names_pictures(sheet) and bool(sheet.label_columns())
    )


def layout_of(sheet: Sheet, options: ReadOptions) -> file_list.FileList | pixel_rows.PixelRows:
    """What the columns of a table hold."""
    is_long = options.dims == 1 and has_a_sample_in_each_row(sheet)
    if is_long and not lists_pictures(sheet.path, options):
        raise TorchcapsError(
            f"{sheet.path} has a column of time, and so a sample in each row; save each recording "
            "as a file of its own, in a folder for its class or listed with its label"
        )
    rows = SignalRows if options.dims == 1 else pixel_rows.PixelRows
    if _holds_pixels(sheet):
        return rows(sheet, None, options)
    if not _names_pictures(sheet) and (packed := pixel_rows.packed_column(sheet)) is not None:
        return rows(sheet, packed, options)
    if (files := file_list.file_column(sheet)) is not None:
        return file_list.FileList(sheet, files)
    values = "samples" if sheet.dims == 1 else "pixels"
    raise TorchcapsError(
        f"{sheet.path} has neither a column of {NOUNS[sheet.dims]} files nor columns of {values}; "
        f"its first row is {format_list(sheet.headings or sheet.sample[0])}"
    )


def read_file(path: Path, options: ReadOptions) -> RawSplits:
    """A table's splits: one, unless a column names them."""
    sheet = Sheet(path, options)
    layout = layout_of(sheet, options)
    if not layout.label_columns:
        is_open = options.dims == 2 and isinstance(layout, pixel_rows.PixelRows)
        advice = "; if its rows are signals, give --dims 1 (dims=1)" if is_open else ""
        raise TorchcapsError(f"{path} has no column of labels{advice}")
    splits = {"train"}
    if sheet.split_column is not None:
        labelled: dict[str, bool] = {}
        for row in sheet.rows():
            split = sheet.split_of(row)
            has_label = any(row[1][column].strip() for column in layout.label_columns)
            labelled[split] = labelled.get(split, False) or has_label
        splits = set(labelled)
        if len(splits) > 1 and not labelled.get("test", True):
            warn(f"the test rows of {path} have no labels, so there is no test split")
            splits.remove("test")
    layout.describe()
    return {split: partial(layout.read, split) for split in sorted(splits)}


def _announced(paths: Sequence[Path]) -> list[Path]:
    """The tables whose names say that they are a split, or the labels."""
    paths = [path for path in paths if "submission" not in path.name.casefold()]
    splits = [path for path in paths if split_mentioned(path.name)]
    if any(split_mentioned(path.name) == "train" for path in splits):
        return splits
    return [p for p in paths if p in splits or {"label", "labels"} & set(words(p.name))]


def lists_pictures(path: Path, options: ReadOptions) -> bool:
    """Whether a table names picture files: with their endings, or by IDs that pictures have."""
    try:
        sheet = Sheet(path, ReadOptions(dims=options.dims))
        if _names_pictures(sheet):
            return True
        files = None if _holds_pixels(sheet) else file_list.file_column(sheet)
    except TorchcapsError:
        return False
    if files is None:
        return False
    names = sheet.values(files)
    return 2 * sum(map(Locator(path, options.dims).knows, names)) > len(names)


def _outranks(path: Path, folders: Sequence[Path], options: ReadOptions) -> bool:
    """Whether a table labels the pictures, though these folders could."""
    if not lists_pictures(path, options):
        return False
    sheet = Sheet(path, ReadOptions(dims=options.dims))
    if _names_pictures(sheet):
        return True
    splits = {split_mentioned(folder.name) for folder in folders} - {None}
    names = {folder.name for folder in folders if not split_mentioned(folder.name)}
    repeats = len(names) > 1 and all(names.intersection(cells) for cells in sheet.sample)
    return not repeats and (split_mentioned(path.name) or "train") not in splits


def labelling(
    files: Sequence[Path], options: ReadOptions, folders: Sequence[Path] = ()
) -> list[Path]:
    """The tables that label a folder's pictures: by their names, or as the options ask.

    `folders` are the likely classes and labelled splits beside them.
    """
    paths = [p for p in tables_among(files, options) if "submission" not in p.name.casefold()]
    announced = _announced(paths)
    chosen = announced if any(_outranks(path, folders, options) for path in announced) else []
    wanted = options.label_column or options.split_column or options.group_column
    if wanted is None or any(_has_column(path, wanted, options.dims) for path in chosen):
        return chosen
    listing = [path for path in paths if lists_pictures(path, options)]
    having = [path for path in listing if _has_column(path, wanted, options.dims)]
    # A table that lacks the column gives the error that lists its columns.
    return having or chosen or ([] if options.from_run else listing[:1])


def _has_column(path: Path, name: str, dims: int) -> bool:
    try:
        return bool(Sheet(path, ReadOptions(dims=dims, label_column=name)).label_columns())
    except TorchcapsError:
        return False


def has_labels(path: Path, options: ReadOptions) -> bool:
    """Whether a test table has a column of labels, with something in it."""
    sheet = Sheet(path, replace(options, from_run=True))
    if options.label_column is not None and sheet.headings:
        is_there = _has_column(path, options.label_column, options.dims)
        return is_there and any(map(sheet.values, sheet.label_columns()))
    return any(map(sheet.values, layout_of(sheet, replace(options, from_run=True)).label_columns))


def note_unused(paths: Sequence[Path]) -> None:
    """Name the tables that were passed over."""
    if paths:
        note(f"Tables not used: {format_list([path.name for path in paths])}.")


def read_folder(paths: Sequence[Path], options: ReadOptions, *, by_name: bool = False) -> RawSplits:
    """A folder's tables, split by their names; a single one only with `by_name`."""
    chosen = _announced(paths) or paths
    note_unused([path for path in paths if path not in chosen])
    if len(chosen) == 1 and not by_name:
        return read_file(chosen[0], options)
    splits: RawSplits = {}
    for split, (path,) in by_split(chosen).items():
        if split == "test" and not has_labels(path, options):
            warn(f"{path} has no labels, so there is no test split")
        else:
            add_split(splits, split, read_file(path, options), path)
    return splits
