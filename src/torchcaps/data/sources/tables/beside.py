"""A table beside folders of classes. It may name their patients, but not give other labels."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torchcaps.data.io.table import simplified
from torchcaps.data.labels import is_number, spelling_key
from torchcaps.data.manifest import Manifest, Manifests
from torchcaps.data.request import Request
from torchcaps.data.sources.tables import reading
from torchcaps.data.sources.tables.file_list import file_column
from torchcaps.data.sources.tables.locating import Locator
from torchcaps.data.sources.tables.sheet import Sheet
from torchcaps.errors import TorchcapsError

_Rows = list[list[str]]
_ABOUT_A_FILE = re.compile(r"width|height|(file)?size|format|date|licen[cs]e|author|source|url|age")


def consult(path: Path, found: Manifests, request: Request) -> Manifests | None:
    """The folders' cases with the table's patients; None if it names no patients of theirs."""
    rows: _Rows = []
    with suppress(TorchcapsError):  # what cannot be read is named as left out
        sheet = Sheet(path, reading.bare(request))
        rows = [cells for batch in sheet.batches() for _, cells in batch]
    if not rows or any(each.labels is None or each.labels.several for each in found.values()):
        return None
    classes = {file: name for each in found.values() for file, name in _classes(each).items()}
    is_known = set(classes.values()) <= set(map(spelling_key, request.class_names or ()))
    key = file_column(sheet)
    if key is None or not reading.lists_files(path, request):
        key = sheet.group_column if key is None else key
        if key is not None and not is_known:
            _refuse_labelled_folders(sheet, rows, key, set(classes.values()))
        return None

    locator, listed = Locator(sheet), defaultdict[Path, _Rows](list)
    for cells in rows:
        files = [file for file in locator.candidates(cells[key]) if file in classes]
        if len(files) > 1:  # each class may have a 1.png
            files = [file for file in files if classes[file] in map(spelling_key, cells)] or files
        for file in files:
            listed[file].append(cells)
    if not is_known:
        _refuse_other_labels(sheet, key, [(classes[file], own[0]) for file, own in listed.items()])
    if (column := sheet.group_column) is None or not listed or request.group_folders:
        return None

    def grouped(each: Manifest) -> Manifest:
        names = [listed[file][0][column] if file in listed else "" for file in each.files]
        return replace(each, groups=sheet.groups(names, each.where), stated_groups=sheet.stated())

    return {split: grouped(each) for split, each in found.items()}


def only_describes(path: Path, request: Request) -> bool:
    """Whether a table lists files with nothing but their patients, sizes and the like."""
    if not reading.lists_files(path, request):
        return False
    sheet = Sheet(path, reading.bare(request))
    return all(_describes(sheet, column) for column in sheet.others(file_column(sheet)))


def _describes(sheet: Sheet, column: int) -> bool:
    return _ABOUT_A_FILE.fullmatch(simplified(sheet.name(column))) is not None


def _classes(manifest: Manifest) -> dict[Path, str]:
    assert manifest.labels is not None
    names = list(map(spelling_key, manifest.labels.names))
    pairs = zip(manifest.files, manifest.labels.values, strict=False)
    return {file: names[code] for file, code in pairs}


def _possible_labels(sheet: Sheet, key: int, rows: _Rows) -> list[int]:
    """The columns that are headed as labels; or else those whose values vary and recur."""
    others = sheet.others(key)
    with suppress(TorchcapsError):
        if headed := [column for column in sheet.label_columns() if column in others]:
            return headed
    others = [c for c in others if not _describes(sheet, c)]
    return [c for c in others if 1 < len({cells[c] for cells in rows}) < len(rows)]


def _refuse_other_labels(sheet: Sheet, key: int, cases: list[tuple[str, list[str]]]) -> None:
    columns = _possible_labels(sheet, key, [cells for _, cells in cases])
    for column in columns:  # the table may repeat the classes, perhaps as numbers
        pairs = {(name, spelling_key(cells[column].strip())) for name, cells in cases}
        if all(name == cell for name, cell in pairs):
            return
        numbers = {cell for _, cell in pairs if is_number(cell)}
        if len(pairs) == len(dict(pairs)) == len(numbers):
            return
    if columns:
        raise TorchcapsError(
            f"the labels could be the folders' names or in {sheet.path}: give label_column, "
            f"such as {sheet.names(columns, 8)}; or move the table away to learn the folders"
        )


def _refuse_labelled_folders(sheet: Sheet, rows: _Rows, key: int, folders: set[str]) -> None:
    own = [cells for cells in rows if spelling_key(cells[key].strip()) in folders]
    columns = _possible_labels(sheet, key, own) if 2 * len(own) > len(folders) else []
    if any(len({cells[column] for cells in own}) < len(own) for column in columns):
        raise TorchcapsError(
            f"{sheet.path} labels the folders, so they are no classes: list each file with its "
            "label, or arrange them as CLASS/PATIENT; or move the table away to learn the folders"
        )
