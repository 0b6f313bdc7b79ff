"""One table as manifests: which kind it is, and one pass over its rows."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from torchcaps.data.io.recording import Recording, is_clock
from torchcaps.data.listing import SPLITS
from torchcaps.data.manifest import Manifest, Manifests
from torchcaps.data.request import Request
from torchcaps.data.sources.layouts import informed
from torchcaps.data.sources.tables.columns import numbered, packed_column
from torchcaps.data.sources.tables.file_list import FileList, file_column
from torchcaps.data.sources.tables.locating import Locator
from torchcaps.data.sources.tables.sheet import Sheet, is_mostly_numbers
from torchcaps.data.sources.tables.value_rows import ValueRows
from torchcaps.errors import TorchcapsError
from torchcaps.messages import warn
from torchcaps.progress import ProgressBar

_MAX_CLASS_COLUMNS = 15  # more numbered columns, and no file endings, are taken for pixels


def open_sheet(path: Path, request: Request) -> Sheet:
    """A table's head. In a list of recordings, `skip_rows` is meant for those."""
    is_list = request.skip_rows is not None and request.dims == 1 and lists_files(path, request)
    return Sheet(path, replace(request, skip_rows=None) if is_list else request)


def bare(request: Request) -> Request:
    """A request for a look at a table that may not be the one that the options are for."""
    return Request(dims=request.dims, skip_rows=None if request.dims == 1 else request.skip_rows)


def has_file_endings(sheet: Sheet) -> bool:
    """Whether the first rows name files outright."""
    return any(sheet.names_file(cell) for cells in sheet.sample[:10] for cell in cells)


def lists_files(path: Path, request: Request) -> bool:
    """Whether a table names input files: with their endings, or by IDs that such files have."""
    with suppress(TorchcapsError):
        if has_file_endings(sheet := Sheet(path, bare(request))):
            return True
        if not _holds_values(sheet) and (files := file_column(sheet)) is not None:
            return 2 * sum(map(Locator(sheet).knows, names := sheet.values(files))) > len(names)
    return False


def _holds_values(sheet: Sheet) -> bool:
    if not any(map(is_mostly_numbers, sheet.sample[:10])):
        return False
    if has_file_endings(sheet):
        return file_column(sheet) is None
    worded = sum(not any(map(str.isdigit, heading)) for heading in sheet.headings)
    is_wide = sheet.width - worded > _MAX_CLASS_COLUMNS
    return is_wide or file_column(sheet) is None or bool(sheet.label_columns())


def kind_of(sheet: Sheet) -> FileList | ValueRows:
    """What the columns of a table hold."""
    path, request = sheet.path, sheet.request
    is_timed = request.dims == 1 and any(map(is_clock, sheet.headings))
    is_long = is_timed and not (
        packed_column(sheet) or numbered(sheet.headings, range(sheet.width))
    )
    if is_long and not lists_files(path, request):
        raise TorchcapsError(
            f"{path} has a column of time, and so a sample in each row; save each recording "
            "as a file of its own, in a folder for its class or listed with its label"
        )
    if _holds_values(sheet):
        return ValueRows(sheet, None)
    if not has_file_endings(sheet) and (packed := packed_column(sheet)):
        return ValueRows(sheet, packed)
    if (files := file_column(sheet)) is not None:
        return FileList(sheet, files)
    cause = f"{path} has neither a column of {request.noun} files nor columns of values"
    raise sheet.refusal(cause, "pass over any title with --skip-rows")


def read_table(path: Path, request: Request, order: list[str] | None = None) -> Manifests:
    """A table's splits. `order` carries the headings of the values from one table to the next."""
    kind = kind_of(sheet := open_sheet(path, request))
    if request.from_run and request.labelled and not kind.label_columns:
        # The run may have learned to tell the subjects apart.
        kind = kind_of(sheet := Sheet(path, sheet.request, finds_patients=False))
    if isinstance(kind, ValueRows):
        kind.match([] if order is None else order)
        is_bare = not request.labelled and not kind.label_columns
        if is_bare and request.shape and kind.size == request.shape[1] + 1:
            warn(f"the rows of {path} have one value more than the model takes; remove any label")
    elif not request.labelled:
        raise TorchcapsError(f"{path} lists files; name those files, or their folder")
    if request.labelled and not kind.label_columns:
        is_open = request.dims == 2 and isinstance(kind, ValueRows)
        advice = "; if its rows are signals, give --dims 1 (dims=1)" if is_open else ""
        raise TorchcapsError(f"{path} has no column of labels; name it with label_column{advice}")
    if sheet.encoding == "cp1252":
        warn(f"{path} is not UTF-8 and is read as Windows-1252; check its class names")
    has_labels = _gather(kind)
    if len(has_labels) > 1 and not has_labels.get("test", True):
        warn(f"the test rows of {path} have no labels, so there is no test split")
        del has_labels["test"]
    found: Manifests = {}
    for split in filter(has_labels.__contains__, SPLITS):
        column = sheet.split_column if request.labelled else None
        part = "" if column is None else f" ({sheet.name(column)}: {split})"
        known = informed(request, {name: each for name, each in found.items() if len(each)})
        each = kind.manifest(split, f"{path}{part}", known)
        notes = sheet.notes(kind.describe(), kind.columns, kind.label_columns)
        if known.multi_label is None and each.labels and each.labels.several:
            rows = map(each.where, np.flatnonzero(each.labels.values.sum(axis=1) > 1)[:1])
            notes += tuple(
                f"{row} has several labels, so this is multi-label data." for row in rows
            )
        found[split] = replace(
            each, notes=(*notes, *each.notes), used_options=each.used_options | sheet.used_options()
        )
    return found


def _gather(kind: FileList | ValueRows) -> dict[str, bool]:
    """Add every row to its split, and return which splits have any label."""
    sheet, has_labels = kind.sheet, dict[str, bool]()
    with ProgressBar(f"Reading {sheet.path}", 0, unit="rows") as bar:
        for batch in sheet.batches():
            by_split = defaultdict(list)
            for row in batch:
                by_split[sheet.split_of(row) if sheet.request.labelled else "train"].append(row)
            for split, rows in by_split.items():
                kind.add(split, rows)
                labels = (cells[c].strip() for _, cells in rows for c in kind.label_columns)
                has_labels[split] = has_labels.get(split) or any(labels)
            bar.advance(len(batch))
    return has_labels


def read_unlabelled(path: Path, request: Request) -> Manifest | None:
    """The signals in a table's rows, for a run to predict; None if it is one recording."""
    assert request.shape is not None
    channels, length = request.shape
    with suppress(TorchcapsError):  # perhaps each signal fills one cell
        file = Recording(path, request)
        count = len(file.columns(str(request.channels))) if request.channels else len(file.numeric)
        is_timed = any(map(is_clock, file.headings))
        if file.is_wide and not request.channels:
            is_one = channels > 1 and sum(n >= file.first for n, _ in file.head) == channels
        elif is_timed:
            is_one = not numbered(file.headings, file.numeric) or count < channels * length
        else:
            is_one = count <= channels + 2 or file.width < min(length, 16)
        if is_one:
            return None
    return read_table(path, request)["train"]
