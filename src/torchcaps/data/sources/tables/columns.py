"""Which columns hold the values and the label, where each row is an image or a signal."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from torchcaps.data.axes import image_sides
from torchcaps.data.io.table import as_numbers, is_missing, used_width
from torchcaps.data.listing import natural_key, ucr_split
from torchcaps.data.sources.tables.cells import whole
from torchcaps.data.sources.tables.sheet import Sheet, is_mostly_numbers

Columns = tuple[list[list[int]], list[int]]  # those of each channel, and those that may be labels

_LAST_NUMBER = re.compile(r"[0-9]+(\.[0-9]+)?([eE]-?[0-9]+)?(?=[^0-9]*$)")
_MIN_PACKED = 16  # a shorter list of numbers may well be labels
_MIN_SAMPLES = 4  # fewer numbered columns, such as age1 and age2, are no channel


def unpack(cell: str) -> list[str]:
    """The values that share a cell."""
    return re.sub(r"[\[\],;]", " ", cell).split()


def packed_column(sheet: Sheet) -> tuple[int, int] | None:
    """The column with a whole input in each cell, as in FER-2013, and the usual input's size."""
    for column in range(sheet.width):
        inputs = [unpack(cell) for cell in sheet.values(column)[:5]]
        size = statistics.mode(map(len, inputs)) if inputs else 0
        alike = sum(len(each) == size and is_mostly_numbers(each) for each in inputs)
        if size >= _MIN_PACKED and 2 * alike > len(inputs):
            return column, size
    return None


def of_pixels(sheet: Sheet) -> Columns:
    """The columns of a table with a pixel in each."""
    pixels, rest = _alike(sheet, sheet.others(*(labels := sheet.label_columns())))
    if labels or rest or math.isqrt(len(pixels)) ** 2 == len(pixels):
        return [pixels], labels or rest

    def likeness(column: int) -> int:
        if len(numbers := as_numbers(cells := sheet.values(column))) < len(cells):
            return 3
        steps = np.diff(np.unique(numbers))
        return 1 + bool((steps == 1).all()) if len(steps) else 0

    ends = {column: likeness(column) for column in (min(pixels), max(pixels))}
    labels = [column for column in ends if ends[column] == max(ends.values())]
    if len(labels) > 1 and sheet.request.dims == 2:  # there may be no image either way
        image_sides(len(pixels) - 1, sheet.path, sheet.request.shape)
    return [[column for column in pixels if column not in labels]], labels


def _alike(sheet: Sheet, columns: list[int]) -> tuple[list[int], list[int]]:
    """The columns whose headings differ only in numbers, in the order of those; and the rest."""
    if not sheet.headings:
        return list(filter(sheet.values, columns)), []
    forms = {c: re.sub("[0-9]+", "#", sheet.headings[c].casefold()) for c in columns}
    uses = Counter(forms.values())
    pixels = [column for column in columns if uses[forms[column]] > 1]
    if 2 * len(pixels) < len(columns):
        return columns, []
    if len({forms[column] for column in pixels}) == 1 and forms[pixels[0]].count("#") == 1:
        pixels.sort(key=lambda column: natural_key(sheet.headings[column]))
    return pixels, [column for column in columns if uses[forms[column]] == 1]


def of_samples(sheet: Sheet) -> Columns:
    """The columns of a table with a sample in each."""
    request = sheet.request
    if not sheet.headings:  # signals differ in length
        sheet.resize(max(used_width(cells) for _, cells in sheet.filled_rows()))
    columns = sheet.others(*(labels := sheet.label_columns()))
    if request.channels is not None:
        chosen = [column for column in sheet.columns(str(request.channels)) if column in columns]
        rest = [column for column in columns if column not in chosen]
        return numbered(sheet.headings, chosen) or [chosen], labels or rest
    if not sheet.headings and len(columns) > 1:
        cells = sheet.values(columns[0])
        counts = any(cells == [str(n + first) for n in range(len(cells))] for first in (0, 1))
        columns = columns[counts and len(cells) > len(request.class_names or range(10)) :]
    channels = numbered(sheet.headings, columns)
    rest = sorted({*columns}.difference(*channels)) if channels else []
    if labels or rest or len(channels) > 1:
        return channels or [[c for c in columns if not _is_text(sheet.values(c))]], labels or rest
    labels = _label_ends(sheet, columns)  # V1, V2… may include the label
    return [[c for c in (channels[0] if channels else columns) if c not in labels]], labels


def numbered(headings: Sequence[str], columns: Sequence[int]) -> list[list[int]]:
    """The channels that headings such as `x0, x1… y0, y1…` or `0.0, 0.004…` stand for."""
    by_stem: dict[str, dict[int, float]] = defaultdict(dict)
    for column in columns if headings else ():
        if number := _LAST_NUMBER.search(heading := headings[column].casefold()):
            stem = heading[: number.start()].removesuffix("-") + "#" + heading[number.end() :]
            by_stem[stem][column] = float(number[0])
    most = max(map(len, by_stem.values()), default=0)
    channels = [found for found in by_stem.values() if len(found) == most]
    if most < _MIN_SAMPLES or 2 * most * len(channels) < len(columns):
        return []
    names = [headings[column] for column in channels[0]]
    # A dash may be a minus sign, as in t-2, t-1, t0.
    is_in_order = any("-" in name for name in names) and names != sorted(names)
    return [list(c) if is_in_order else sorted(c, key=c.__getitem__) for c in channels]


def _is_text(cells: Sequence[str]) -> bool:
    return 2 * len(as_numbers(cells)) < sum(not is_missing(cell) for cell in cells)


def _label_ends(sheet: Sheet, columns: Sequence[int]) -> list[int]:
    """Of the first and the last column, those that may hold the labels."""
    request = sheet.request
    if len(columns) < 3:
        return []
    if ucr_split(sheet.path.name) and not sheet.headings:
        return [columns[0]]
    ends, middle = (columns[0], columns[-1]), columns[len(columns) // 2]
    texts = [column for column in ends if _is_text(sheet.values(column))]
    if texts or (not request.labelled and request.shape and request.shape[1] == len(columns)):
        return texts
    # All rows count, since a table is often sorted by class.
    seen: dict[int, set[str]] = {column: set() for column in (*ends, middle)}
    for batch in sheet.batches():
        for column, names in seen.items():
            if len(names) < 10_000:
                names.update(whole(cells[column].strip()) for _, cells in batch)
    are_whole = {c: all(re.fullmatch("-?[0-9]+", name) for name in seen[c]) for c in seen}
    most = len(seen[middle]) / 2 if are_whole[middle] else math.inf
    varied = [column for column in ends if are_whole[column] and 1 < len(seen[column]) < most]
    known = [column for column in ends if seen[column] <= set(request.class_names or ())]
    return [column for column in known if column in varied] or varied or known
