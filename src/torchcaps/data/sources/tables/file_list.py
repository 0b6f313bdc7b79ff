"""A table that lists files and their labels."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from torchcaps.data import labels
from torchcaps.data.io.finding import matching
from torchcaps.data.io.table import Row, simplified
from torchcaps.data.listing import split_mentioned
from torchcaps.data.manifest import Manifest, StatedGroups
from torchcaps.data.request import Request
from torchcaps.data.sources.patients import PATIENT_FOLDER, inner_folders
from torchcaps.data.sources.tables.cells import mark, read_labels, whole
from torchcaps.data.sources.tables.locating import Locator
from torchcaps.data.sources.tables.sheet import Sheet
from torchcaps.errors import TorchcapsError
from torchcaps.messages import warn

_FILE_HEADING = re.compile(
    r"(image|img|picture|photo|scan|volume|series|record|recording)?(file|folder|dir)?(name|path|id)?s?"
)
_NUMBERED_LABEL = re.compile(r"(label|class|category|tag)[0-9]+")


def file_column(sheet: Sheet) -> int | None:
    """The column of file names: by its endings, or else by its heading."""
    headings = [simplified(heading) for heading in sheet.headings]
    named = [c for c, text in enumerate(headings) if text and _FILE_HEADING.fullmatch(text)]
    columns, rows = range(min(sheet.width, 1000)), sheet.sample[:20]
    ending = [c for c in columns if 2 * sum(sheet.names_file(row[c]) for row in rows) >= len(rows)]
    found = [column for column in ending if column in named] or ending
    found = found or [c for c in named if headings[c] != "id"] or named
    if not found and sheet.request.dims == 3:  # a patient's folder of slices
        found = [
            c for c in sheet.patient_columns if any(map(Locator(sheet).knows, sheet.values(c)))
        ]
    return next(iter(found), None)


def _from_class(paths: list[Path], found: labels.Labels) -> list[tuple[str, ...]]:
    """If the files lie as CLASS/FOLDER/file, those steps of each."""
    routes = [path.parts[-3:] for path in paths]
    if found.several or len(found.values) != len(routes):
        return []
    pairs = {(route[0], int(label)) for route, label in zip(routes, found.values, strict=True)}
    are_classes = 1 < len(pairs) == len(dict(pairs)) == len(found.names)
    return routes if are_classes else []


class FileList:
    """Gathers the rows of each split, whose column `files` names the inputs."""

    def __init__(self, sheet: Sheet, files: int) -> None:
        self.sheet, self.columns, self._locator = sheet, [files], Locator(sheet)
        self._rows: dict[str, dict[int, list[str]]] = defaultdict(dict)
        named = sheet.label_columns()
        found = named or [c for c in sheet.others(files) if sheet.headings or sheet.values(c)]
        marks = ([mark(cell) for cell in sheet.values(column)] for column in found)
        self._are_classes = (
            len(found) > 1
            and bool(sheet.headings)
            and all(3 * each.count(None) <= len(each) for each in marks)
        )
        if len(found) > 1 and not self._are_classes and not named:
            numbered = [c for c in found if _NUMBERED_LABEL.fullmatch(simplified(sheet.name(c)))]
            if not numbered:
                raise sheet.unclear_labels(found)
            found = numbered
        cells = sheet.values(found[0]) if found and not named and sheet.request.labelled else []
        if cells and all(map(sheet.names_file, cells)):
            raise TorchcapsError(
                f"{sheet.path}: {sheet.name(found[0])!r} lists files, such as masks, and no "
                "classes; add a column of labels"
            )
        self.label_columns = found

    def describe(self) -> str:
        """Where the inputs come from."""
        return f"{self.sheet.request.noun}s from {self.sheet.name(self.columns[0])!r}"

    def add(self, split: str, rows: list[Row]) -> None:
        """Keep these rows."""
        self._rows[split].update(rows)

    def manifest(self, split: str, title: str, request: Request) -> Manifest:
        """The cases that were added to a split."""
        sheet, rows, columns = self.sheet, self._rows.pop(split), self.label_columns
        written = {number: cells[self.columns[0]] for number, cells in rows.items()}
        folder = split_mentioned(sheet.path.name) if sheet.split_column is None else split
        paths, missing = self._locator.find(written, folder)
        listed: dict[Path, list[int]] = defaultdict(list)
        for number, path in paths.items():
            listed[path].append(number)
        unsure = self._uncertain(rows) if self._are_classes else set()
        chosen = matching(list(listed), request.pattern, title)
        listed = {path: listed[path] for path in chosen if unsure.isdisjoint(listed[path])}
        if not (cases := list(listed.values())):
            return Manifest(title=title, inputs=[], labels=labels.from_names([]), missing=missing)
        if (twice := max(cases, key=len))[1:] and not request.multi_label:
            warn(
                f"{sheet.path}, rows {twice[0]} and {twice[1]} list the same {request.noun}; "
                "it counts once, with the labels of all its rows"
            )

        def where(index: int) -> str:
            return sheet.where(cases[index][0])

        if self._are_classes:
            if len({*(names := list(map(sheet.name, columns)))}) < len(names):
                raise TorchcapsError(f"{sheet.path} has two columns with the same heading")
            marks = {n: [self._mark(n, rows[n], column) for column in columns] for n in paths}
            table = np.array([np.any([marks[n] for n in case], axis=0) for case in cases])
            counts = table.sum(axis=1)
            if request.multi_label is None and (counts.min(), counts.max()) == (0, 1):
                warn(f"{where(counts.argmin())} has no label, so this is read as multi-label data")
            found = labels.from_table(table, names)
        else:
            texts = [[rows[number][c] for number in case for c in columns] for case in cases]
            found = read_labels(texts, simplified(sheet.name(columns[0])), request, where)
        groups, stated = None, sheet.stated()
        if (group := sheet.group_column) is not None:
            groups = sheet.groups([rows[case[0]][group] for case in cases], where)
        elif any(folders := [PATIENT_FOLDER.search(written[case[0]]) for case in cases]):
            groups = np.array([folder[0] if folder else "" for folder in folders])
            stated = StatedGroups("the patients' folders", says_patients=True)
        elif request.group_folders is not False and (routes := _from_class(list(listed), found)):
            groups, stated = inner_folders(routes)
        return Manifest(
            title=title,
            inputs=list(listed),
            labels=found,
            groups=groups,
            stated_groups=stated,
            name=lambda index: written[cases[index][0]].strip(),
            place=where,
            missing=missing,
        )

    def _uncertain(self, rows: dict[int, list[str]]) -> set[int]:
        """The rows with CheXpert's −1. Where nothing else means no, as in CelebA, it does."""
        columns = self.label_columns
        texts = {cells[column] for cells in rows.values() for column in columns}
        minus = {text for text in texts if whole(text.strip()) == "-1"}
        if not minus or all(map(mark, texts - minus)):
            return set()
        found = [n for n, cells in rows.items() if any(cells[c] in minus for c in columns)]
        cause = f"{self.sheet.where(found[0])}: -1 (uncertain) is neither yes nor no"
        if len(found) == len(rows):
            raise TorchcapsError(f"{cause}, and every row has one; write 0 or 1 in its place")
        warn(f"{cause}; such rows are left out ({len(found):,}). To keep them, write 0 or 1")
        return set(found)

    def _mark(self, row: int, cells: list[str], column: int) -> bool:
        if (found := mark(cells[column])) is None:
            cause = f"expected 0 or 1, not {cells[column][:60]!r}"
            raise TorchcapsError(f"{self.sheet.where(row, column)}: {cause}")
        return found
