"""The cells of a signal as numbers, with NaN for those that are missing."""

from collections.abc import Callable, Sequence

import numpy as np

from torchcaps.data.readers.table.sheet import as_number, is_missing, is_numeric
from torchcaps.errors import TorchcapsError


def parse_samples(rows: Sequence[Sequence[str]], where: Callable[[int, int], str]) -> np.ndarray:
    """Rows of equally many cells as float64. `where` names a row and a column among them."""
    try:
        lines = ["\t".join(cells).replace(",", ".") or "nan" for cells in rows]
        values = np.loadtxt(lines, np.float64, comments=None, delimiter="\t", ndmin=2)
        if values.shape == (len(rows), len(rows[0])):
            return values
    except ValueError:
        pass
    values = np.full((len(rows), len(rows[0])), np.nan)
    for row, cells in enumerate(rows):  # cell by cell, for blanks and to name the one at fault
        for column, cell in enumerate(cells):
            if is_numeric(cell):
                values[row, column] = as_number(cell)
            elif not is_missing(cell):
                raise TorchcapsError(f"{where(row, column)}: {cell[:60]!r} is not a number")
    return values
