"""Writing CSV that a spreadsheet opens as it is: names stay text, in any alphabet."""

import codecs
import csv
import io
import re
import shutil
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torchcaps import files

_FORMULA = re.compile(r"[\t\r\n']|\s*[=+\-@]")
_NUMBER_OR_DATE = re.compile(r"[\s.,]*\d[\d\s.,:/%+\-]*(e[+\-]?\d+)?", re.IGNORECASE)
_MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    "|oct(ober)?|nov(ember)?|dec(ember)?)"
)
_DIGITS = r"[\s.,:/\-]*\d[\d\s.,:/\-]*"
_DATE_IN_WORDS = re.compile(  # Such as 1-Mar, SEPT2 and 3 pm.
    rf"{_DIGITS}({_MONTH}({_DIGITS})?|[ap]m)\s*|\s*{_MONTH}{_DIGITS}", re.IGNORECASE
)
_SHOWN_AS_IT_IS = re.compile(r"0|[1-9][0-9]{0,10}")


def write_rows(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Writes the rows as they come, and replaces the file once it is whole."""
    with files.output(path) as temporary:
        is_ascii = True
        with temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as table:
            for line in map(csv_line, rows):
                table.write(line)
                is_ascii = is_ascii and line.isascii()
        # Excel reads UTF-8 only after a byte-order mark, which plain ASCII is better without.
        if not is_ascii:
            unmarked = temporary.rename(temporary.with_name(f"{temporary.name}~"))
            with unmarked.open("rb") as source, temporary.open("wb") as marked:
                marked.write(codecs.BOM_UTF8)
                shutil.copyfileobj(source, marked)


def csv_line(cells: Iterable[Any]) -> str:
    line = io.StringIO()
    writer = csv.writer(line, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(_as_text(cell) if isinstance(cell, str) else cell for cell in cells)
    return line.getvalue()


def _as_text(name: str) -> str:
    plain = unicodedata.normalize("NFKC", name)  # Some spreadsheets take a full-width = as one.
    changed = _NUMBER_OR_DATE.fullmatch(plain) and not _SHOWN_AS_IT_IS.fullmatch(name)
    return (
        f"'{name}" if changed or _DATE_IN_WORDS.fullmatch(plain) or _FORMULA.match(plain) else name
    )
