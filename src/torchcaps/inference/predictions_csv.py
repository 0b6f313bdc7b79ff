"""Predictions as CSV, in which names stay text."""

import codecs
import csv
import io
import os
import re
import shutil
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from torchcaps import files
from torchcaps.errors import TorchcapsError

_HEADING = b'"path","label","score"'
_FORMULA = re.compile(r"[\t\r\n']|\s*[=+\-@]")
_NUMBER_OR_DATE = re.compile(r"[\s.,]*\d[\d\s.,:/%+\-]*(e[+\-]?\d+)?", re.IGNORECASE)
_SHOWN_AS_IT_IS = re.compile(r"0|[1-9][0-9]{0,10}")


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
    if not isinstance(file, str | os.PathLike):
        file.writelines(csv_lines(predictions))
        return
    check_target(Path(file))
    with files.output(Path(file)) as temporary:
        is_ascii = True
        with temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as table:
            for line in csv_lines(predictions):
                table.write(line)
                is_ascii = is_ascii and line.isascii()
        # Excel reads UTF-8 only after a byte-order mark, which plain ASCII is better without.
        if not is_ascii:
            unmarked = temporary.rename(temporary.with_name(f"{temporary.name}~"))
            with unmarked.open("rb") as source, temporary.open("wb") as marked:
                marked.write(codecs.BOM_UTF8)
                shutil.copyfileobj(source, marked)


def csv_lines(predictions: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """The heading, and then each row as soon as its prediction comes."""
    rows = map(_row, predictions)
    first = next(rows, None)
    yield _line(first or ["path", "label", "score"])
    for row in chain([first], rows) if first else ():
        yield _line(row.values())


def _line(cells: Iterable[Any]) -> str:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerow(cells)
    return line.getvalue()


def check_target(path: Path) -> None:
    """Refuses a path that cannot be written, or that holds anything but predictions."""
    files.check_output(path, "a file of predictions", _holds_predictions)
    if not path.parent.is_dir():
        raise TorchcapsError(f"cannot write {path}: the folder {path.parent} does not exist")


def _holds_predictions(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(64).removeprefix(codecs.BOM_UTF8)
    return not start or start.startswith(_HEADING)


def _row(prediction: Mapping[str, Any]) -> dict[str, Any]:
    row = {
        "path": as_text(prediction["path"] or ""),
        "label": as_text(prediction["label"]),
        "score": prediction["score"],
    }
    if "labels" in prediction:
        row["labels"] = as_text("|".join(prediction["labels"]))
    row |= {f"score:{name}": score for name, score in prediction["scores"].items()}
    for name, vector in prediction.get("capsules", {}).items():
        row |= {f"capsule:{name}:{index}": value for index, value in enumerate(vector)}
    # Last, so that a program which counts the columns above goes on working.
    if "familiar" in prediction:
        row["familiar"] = {True: "true", False: "false", None: ""}[prediction["familiar"]]
        row["familiarity"] = prediction["familiarity"]
    places = (key for key in ("row", "evidence") if key in prediction)
    return row | {key: as_text(prediction[key] or "") for key in places}


def as_text(name: str) -> str:
    plain = unicodedata.normalize("NFKC", name)  # Some spreadsheets take a full-width = as one.
    changed = _NUMBER_OR_DATE.fullmatch(plain) and not _SHOWN_AS_IT_IS.fullmatch(name)
    return f"'{name}" if changed or _FORMULA.match(plain) else name
