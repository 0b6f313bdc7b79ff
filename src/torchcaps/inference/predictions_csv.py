"""Predictions as CSV, in which names stay text."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from torchcaps import files
from torchcaps.errors import TorchcapsError

_HEADING = b'"path","label","score"'
_FORMULA = re.compile(r"[\t\r\n']|\s*[=+\-@]")
_NUMBER_OR_DATE = re.compile(r"[\s.,]*\d[\d\s.,:/%+\-]*(e[+\-]?\d+)?", re.IGNORECASE)
_SHOWN_AS_IT_IS = re.compile(r"0|[1-9][0-9]{0,10}")


def write_csv(predictions: Sequence[Mapping[str, Any]], file: files.PathLike | TextIO) -> None:
    """Writes what `predict` returned as CSV, a row for each picture.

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
    rows = [_row(prediction) for prediction in predictions]
    table = io.StringIO()
    writer = csv.writer(table, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(rows[0] if rows else ["path", "label", "score"])
    writer.writerows(row.values() for row in rows)
    text = table.getvalue()
    if not isinstance(file, str | os.PathLike):
        file.write(text)
        return
    check_target(Path(file))
    # Excel reads UTF-8 only after a byte-order mark, which plain ASCII is better without.
    content = text.encode("ascii" if text.isascii() else "utf-8-sig", "backslashreplace")
    with files.output(Path(file)) as temporary:
        temporary.write_bytes(content)


def check_target(path: Path) -> None:
    """Refuses a path that cannot be written, or that holds anything but predictions."""
    files.check_output(path, "a file of predictions", _holds_predictions)
    if not path.parent.is_dir():
        raise TorchcapsError(f"cannot write {path}: the folder {path.parent} does not exist")


def _holds_predictions(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(64).removeprefix(b"\xef\xbb\xbf")
    return not start or start.startswith(_HEADING)


def _row(prediction: Mapping[str, Any]) -> dict[str, Any]:
    row = {
        "path": _as_text(prediction["path"] or ""),
        "label": _as_text(prediction["label"]),
        "score": prediction["score"],
    }
    if "labels" in prediction:
        row["labels"] = _as_text("|".join(prediction["labels"]))
    row |= {f"score:{name}": score for name, score in prediction["scores"].items()}
    for name, vector in prediction.get("capsules", {}).items():
        row |= {f"capsule:{name}:{index}": value for index, value in enumerate(vector)}
    return row


def _as_text(name: str) -> str:
    plain = unicodedata.normalize("NFKC", name)  # Some spreadsheets take a full-width = as one.
    changed = _NUMBER_OR_DATE.fullmatch(plain) and not _SHOWN_AS_IT_IS.fullmatch(name)
    return f"'{name}" if changed or _FORMULA.match(plain) else name
