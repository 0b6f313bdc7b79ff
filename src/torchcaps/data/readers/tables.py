"""CSV and TSV files: which kind each is, and which of a folder's tables are data."""

from collections.abc import Sequence
from pathlib import Path

from torchcaps.data.listing import split_mentioned, words
from torchcaps.data.parts import RawSplits, ReadOptions
from torchcaps.data.pictures import has_image_suffix
from torchcaps.data.readers import file_table, pixel_table
from torchcaps.data.readers.files import add_split, by_split
from torchcaps.data.readers.sheet import Sheet, is_mostly_numbers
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
    return file_table.file_column(sheet) is None or (
        not _names_pictures(sheet) and bool(sheet.label_columns())
    )


def read_file(path: Path, options: ReadOptions) -> RawSplits:
    """One table of either kind."""
    sheet = Sheet(path, options.label_column)
    if _holds_pixels(sheet):
        return pixel_table.read(sheet)
    files = file_table.file_column(sheet)
    if files is None:
        raise TorchcapsError(
            f"{path} has neither a column of picture files nor columns of pixels; "
            f"its first row is {format_list(sheet.headings or sheet.sample[0])}"
        )
    return file_table.read(sheet, files)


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
    sheet = Sheet(path)
    if options.label_column is not None and sheet.headings:
        return Sheet(path, options.label_column).has_label_column()
    if _holds_pixels(sheet):
        column = pixel_table.label_column(Sheet(path, options.label_column))
        return column is not None and bool(sheet.values(column))
    files = file_table.file_column(sheet)
    return files is None or any(map(sheet.values, file_table.label_columns(sheet, files)[0]))


def read_folder(paths: Sequence[Path], options: ReadOptions) -> RawSplits:
    """A folder's tables, split by their names."""
    chosen = announced(paths) or paths
    if others := [path.name for path in paths if path not in chosen]:
        notice("These tables are not used: %s.", format_list(others))
    if len(chosen) == 1:
        return read_file(chosen[0], options)
    parts: RawSplits = {}
    for split, (path,) in by_split(chosen).items():
        if split == "test" and not _has_labels(path, options):
            warn(f"{path} has no labels, so there is no test split")
            continue
        inner = read_file(path, options)
        add_split(parts, split, inner, path)
    return parts
