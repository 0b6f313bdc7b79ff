"""Labels typed into the cells of a table."""

import ast
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import lru_cache

import numpy as np

from torchcaps.data import labels
from torchcaps.data.request import Request
from torchcaps.errors import TorchcapsError
from torchcaps.messages import warn

_FAILED = re.compile(r"#(N/A|NV|[A-Z/0]+[!?])|nan|NaN|<NA>")
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|average|mean):?", re.IGNORECASE)
_MARKS = {
    **dict.fromkeys(("1", "true", "yes", "x"), True),
    **dict.fromkeys(("0", "-1", "false", "no", ""), False),
}


@lru_cache(256)
def mark(cell: str) -> bool | None:
    """Whether a cell of a class's own column says yes or no; None if it says neither."""
    return _MARKS.get(whole(cell.strip()).casefold())


def whole(name: str) -> str:
    """`3` for the `3.0` of pandas and the `3.000e+00` of NumPy; any other name as it is."""
    digits = unicodedata.normalize("NFKC", name) if name.isdecimal() else name
    if re.fullmatch(r"-?[0-9]+,00+", digits):
        return digits.partition(",")[0]
    if labels.is_number(digits) and re.search(r"\.|[eE][+-]", digits):
        number = Decimal(digits)
        return str(int(number)) if number == int(number) else digits
    return digits


def read_groups(cells: Sequence[str], where: Callable[[int], str], *, needed: bool) -> np.ndarray:
    """The name of each case's group, which may be missing unless it is `needed`."""
    names = {text: whole(labels.clean_name(text)) for text in dict.fromkeys(cells)}
    for text, name in names.items():
        if needed and (not name or _FAILED.fullmatch(name)):
            raise TorchcapsError(f"{where(cells.index(text))} has no group")
    labels.report_merged(names.items(), f"{where(0)} and below", "group")
    return np.array([names[text] for text in cells])


def _literal_names(text: str, where: str) -> list[str] | None:
    """The names in a list as JSON or Python write it, or in Label Studio's `{"choices": …}`."""
    if not re.match(r"""[\[{]\s*[\]"'\[{]|\(\s*["']""", text):
        return None
    try:
        # NumPy prints no commas, without which Python would join the names into one.
        value = ast.literal_eval(
            re.sub(r"(?<=[^,]')\s+(?=')", ",", text[:10_000].replace("\\/", "/"))
        )
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        value = None
    if isinstance(value, dict) and list(value) == ["choices"]:
        value = value["choices"]
    if isinstance(value, list | tuple | set) and all(isinstance(v, str | int) for v in value):
        return sorted(map(str, value)) if isinstance(value, set) else list(map(str, value))
    if text[0] == "(" or (value is None and text[0] == "[" and "{" not in text):
        return None
    raise TorchcapsError(
        f"{where}: the cell {text[:60]!r} is JSON, but no plain list of labels; "
        "write the labels as names, with ; between them"
    )


def read_labels(
    cells: Sequence[Sequence[str]], heading: str, request: Request, where: Callable[[int], str]
) -> labels.Labels:
    """The labels of cases that have one cell each, or several.

    A cell is split at `;` and `|`. Commas and spaces are also found inside names, so they split
    only where the names show that they are lists.
    """
    first_use = {text: i for i in reversed(range(len(cells))) for text in cells[i]}
    uses = Counter(text for texts in cells for text in texts)
    tidy = {text: whole(labels.clean_name(text)) for text in uses}
    words = [name for name in tidy.values() if re.search(r"[^-0-9.,;|\s]", name)]
    for text, name in tidy.items():
        if _FAILED.fullmatch(name) or "\n" in name or "\r" in name:
            cause = "marks a missing value; fill it in, or delete the row"
            cause = cause if _FAILED.fullmatch(name) else "spans several lines"
            raise TorchcapsError(f"{where(first_use[text])}: the label {name[:60]!r} {cause}")
        if _TOTAL.fullmatch(name) and first_use[text] == len(cells) - 1:
            raise TorchcapsError(f"{where(len(cells) - 1)} looks like a row of totals; delete it")
        is_stray = words == [name] and len(tidy) > 3 and uses[text] == 1
        if name == "None" or (is_stray and not labels.missing_marks([name])):
            warn(f"{where(first_use[text])}: {name!r} is taken for a class, not a missing label")

    # A run's class, or with `multi_label=False` any list, stays as it is written.
    keeps_lists = request.multi_label is False and request.class_names is None
    literals = {
        name: names
        for text, name in tidy.items()
        if name not in (request.class_names or ()) and not (keeps_lists and name[:1] != "{")
        if (names := _literal_names(name, where(first_use[text]))) is not None
    }
    distinct = [name for name in dict.fromkeys(tidy.values()) if name and name not in literals]
    written = _lists(distinct, heading, request, where(0)) | literals
    lists = {
        text: [whole(labels.clean_name(piece)) for piece in pieces if piece.strip()]
        for text, pieces in written.items()
    }
    whole_cells = [(text, name) for text, name in tidy.items() if lists.get(name) == [name]]
    listed = [piece for text, pieces in written.items() if pieces != [text] for piece in pieces]
    spellings = [*whole_cells, *((piece, whole(labels.clean_name(piece))) for piece in listed)]
    labels.report_merged(spellings, f"{where(0)} and below")
    sets = [
        list(dict.fromkeys(name for text in texts for name in lists.get(tidy[text], ())))
        for texts in cells
    ]
    if request.multi_label or any(len(names) > 1 for names in sets):
        return labels.from_name_sets(sets, where(0))
    if [] in sets:
        raise TorchcapsError(f"{where(sets.index([]))} has no label")
    return labels.from_names(names[0] for names in sets)


def _split(text: str, separators: str) -> list[str]:
    pieces = (piece.strip().strip("'\"") for piece in re.split(f"[{separators}]", text))
    return [piece for piece in pieces if piece]


def _lists(texts: list[str], heading: str, request: Request, where: str) -> dict[str, list[str]]:
    """The names in each different cell."""
    if request.multi_label is False:
        return {text: [text] for text in texts}
    if request.class_names:
        return {text: _known_names(text, set(request.class_names)) for text in texts}
    if all(text[0] + text[-1] == "[]" for text in texts):
        return {text: _split(text[1:-1], ",") for text in texts}
    if any(re.search("[;|]", text) for text in texts):
        return {text: _split(text, ";|") for text in texts}

    by_comma = {text: _split(text, ",") for text in texts}
    if any("," in text for text in texts) and (request.multi_label or _recombine(by_comma)):
        return by_comma
    by_space = {text: _split(text, r"\s") for text in texts}
    # A word is a label if it fills a cell, is a number, or both starts and continues cells.
    later = {name for names in by_space.values() for name in names[1:]}
    known = set(texts) | (later & {name for names in by_space.values() for name in names[:1]})
    known |= {name for names in by_space.values() for name in names if labels.is_number(name)}
    listed = [text for text, names in by_space.items() if names[1:] and known.issuperset(names)]
    if _recombine(by_space) and (request.multi_label or heading == "tags"):
        return by_space
    if listed and heading.endswith(("labels", "classes", "categories")):
        return by_space
    if listed:
        raise TorchcapsError(
            f"{where} and below: {listed[0]!r} could be one label or several; "
            "say which with multi_label"
        )
    return {text: [text] for text in texts}


def _recombine(lists: dict[str, list[str]]) -> bool:
    """Whether some piece turns up in different cells, as the members of lists do."""
    uses = Counter(name for names in lists.values() for name in set(map(whole, names)))
    return max(uses.values(), default=0) > 1


def _known_names(text: str, classes: set[str]) -> list[str]:
    if text in classes:
        return [text]
    if text[0] + text[-1] == "[]":
        text = text[1:-1]
    for separators in (";|", ",", r"\s"):
        pieces = _split(text, separators)
        if pieces != [text] and (separators == ";|" or classes.intersection(map(whole, pieces))):
            return pieces
    return [text]
