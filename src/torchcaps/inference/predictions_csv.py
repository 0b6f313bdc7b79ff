"""Predictions as CSV."""

import codecs
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from torchcaps import files
from torchcaps.inference.csv_files import csv_line, write_rows

_HEADING = b'"path","label","score"'


def write_csv(predictions: Iterable[Mapping[str, Any]], file: files.PathLike | TextIO) -> None:
    """Writes what `predict` returned as CSV, a row for each input.

    A name that a spreadsheet would run as a formula or change, such as `=A1`, `007` or `3-4`, gets
    an apostrophe in front.

    Args:
        predictions: From `predict`.
        file: An open text file, or a path. Only earlier predictions are overwritten.

    Examples:
        >>> import sys
        >>> write_csv([{"path": "=1.png", "label": "a", "score": 0.9, "scores": {}}], sys.stdout)
        "path","label","score"
        "'=1.png","a",0.9
    """
    if isinstance(file, str | os.PathLike):
        files.check_output(Path(file), "a file of predictions", _holds_predictions)
        write_rows(Path(file), _rows(predictions))
    else:
        file.writelines(csv_lines(predictions))


def csv_lines(predictions: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    return map(csv_line, _rows(predictions))


def _rows(predictions: Iterable[Mapping[str, Any]]) -> Iterator[Iterable[Any]]:
    """The heading, and then each row as soon as its prediction comes."""
    rows = map(_row, predictions)
    first = next(rows, None)
    yield from [first, first.values()] if first else [["path", "label", "score"]]
    yield from (row.values() for row in rows)


def _holds_predictions(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(64).removeprefix(codecs.BOM_UTF8)
    return not start or start.startswith(_HEADING)


def _row(prediction: Mapping[str, Any]) -> dict[str, Any]:
    row = {key: prediction[key] for key in ("path", "label", "score")}
    if "labels" in prediction:
        row["labels"] = "|".join(prediction["labels"])
    row |= {f"score:{name}": score for name, score in prediction["scores"].items()}
    for name, vector in prediction.get("capsules", {}).items():
        row |= {f"capsule:{name}:{index}": value for index, value in enumerate(vector)}
    # Last, so that a program which counts the columns above goes on working.
    if "familiar" in prediction:
        row["familiar"] = {True: "true", False: "false", None: ""}[prediction["familiar"]]
        row["familiarity"] = prediction["familiarity"]
    return row | {key: prediction[key] for key in ("row", "evidence") if key in prediction}
