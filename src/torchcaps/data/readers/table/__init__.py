"""CSV and TSV files: which kind each is, and which of a folder's tables are data."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from torchcaps.data.listing import split_mentioned, words
from torchcaps.data.parts import RawSplits, ReadOptions
from torchcaps.data.pictures import has_image_suffix
from torchcaps.data.readers.files import add_split, by_split
from torchcaps.data.readers.table import file_list, pixel_rows
from torchcaps.data.readers.table.sheet import Sheet, is_mostly_numbers
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list, notice, warn

_MAX_CLASS_COLUMNS = 15  # more numbered columns, and no file endings, are taken for pixels


def _names_pictures(sheet: Sheet) -> bool:
    return any(has_image_suffix(cell) for cells in sheet.sample[:10] for cell in cells)


def _holds_pixels(sheet: Sheet) -> bool:
    if not any(map(is_mostly_numbers, sheet.sample[:10])):
        return False
    worded = sum(not any(map(str.isdigit, heading)) for heading in sheet.headings)
    if sheet.width - worded > _MAX_CLASS_COLUMNS and not _names_pictures(sheet):
        return True
    return file_list.file_column(sheet) is None or (
        not _names_pictures(sheet) and bool(sheet.label_columns())
    )


def _layout(sheet: Sheet) -> file_list.FileList | pixel_rows.PixelRows:
    if _holds_pixels(sheet):
        return pixel_rows.PixelRows(sheet)
    if (files := file_list.file_column(sheet)) is not None:
        return file_list.FileList(sheet, files)
    raise TorchcapsError(
        f"{sheet.path} has neither a column of picture files nor columns of pixels; "
        f"its first row is {format_list(sheet.headings or sheet.sample[0])}"
    )


def read_file(path: Path, options: ReadOptions) -> RawSplits:
    """A table's splits: one, unless a column names them."""
    sheet = Sheet(path, options.label_column)
    layout = _layout(sheet)
    if not layout.label_columns:
        raise TorchcapsError(f"{path} has no column of labels")
    splits = ["train"] if sheet.split_column is None else set(map(sheet.split_of, sheet.rows()))
    return {split: partial(layout.read, split) for split in sorted(splits)}


def announced(paths: Sequence[Path]) -> list[Path]:
    """The tables whose names say that they are a split, or the labels."""
    paths = [path for path in paths if "submission" not in path.name.casefold()]
    splits = [path for path in paths if split_mentioned(path.name)]
    if any(split_mentioned(path.name) == "train" for path in splits):
        return splits
    return [p for p in paths if p in splits or {"label", "labels"} & set(words(p.name))]


def lists_pictures(path: Path) -> bool:
    """Whether a table names picture files."""
    try:
        return _names_pictures(Sheet(path))
    except TorchcapsError:
        return False


def _has_labels(path: Path, options: ReadOptions) -> bool:
    sheet = Sheet(path, options.label_column)
    if options.label_column is not None and sheet.headings:
        try:
            return any(map(sheet.values, sheet.label_columns()))
        except TorchcapsError:
            return False
    return any(map(sheet.values, _layout(sheet).label_columns))


def read_folder(paths: Sequence[Path], options: ReadOptions) -> RawSplits:
    """A folder's tables, split by their names."""
    chosen = announced(paths) or paths
    if others := [path.name for path in paths if path not in chosen]:
        notice("These tables are not used: %s.", format_list(others))
    if len(chosen) == 1:
        return read_file(chosen[0], options)
    splits: RawSplits = {}
    for split, (path,) in by_split(chosen).items():
        if split == "test" and not _has_labels(path, options):
            warn(f"{path} has no labels, so there is no test split")
        else:
            add_split(splits, split, read_file(path, options), path)
    return splits
