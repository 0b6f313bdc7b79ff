"""Labels as names: read from arrays and text, put in order, and matched to a list of classes."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from torchcaps.data import limits
from torchcaps.data.listing import natural_key
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list, warn
from torchcaps.tasks import Task

_NUMBER = re.compile(r"[+-]?([0-9]{1,30}(\.[0-9]{0,30})?|\.[0-9]{1,30})([eE][+-]?[0-9]{1,2})?")
_NO_LABEL = re.compile(r"(?i:#?n/a|n\.a\.?|<na>|unlabell?ed)|nan|NaN|NULL|null|NA|\?")


@dataclass(frozen=True)
class Labels:
    """Indices [N] into `names`, or a boolean table [N, len(names)]."""

    values: np.ndarray
    names: tuple[str, ...]

    @property
    def several(self) -> bool:
        """Whether an image may have no label or more than one."""
        return self.values.ndim == 2

    def subset(self, rows: Sequence[int]) -> "Labels":
        """The labels of some images, without the names that only the others had."""
        values = self.values[list(rows)]
        if not self.several:
            return from_names(self.names[code] for code in values)
        kept = np.flatnonzero(values.any(axis=0) | ~self.values.any(axis=0))
        return Labels(values[:, kept], tuple(self.names[code] for code in kept))


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def clean_name(name: object) -> str:
    """A label's name, the same whichever system spelled its accents."""
    return unicodedata.normalize("NFC", str(name)).strip()


def spelling_key(name: str) -> str:
    """What `Sea_lion` and `sea lion.` have in common, or `07` and `7.0`."""
    if is_number(name):
        number = Decimal(name)
        return str(int(number)) if number == int(number) else name
    folded = unicodedata.normalize("NFKC", name.rstrip(".,") or name).casefold()
    return re.sub(r"(?<=[^\W\d_])[\s_-]+(?=\w)", " ", folded)


def missing_marks(names: Collection[str]) -> set[str]:
    """The names that stand for no label. Among codes like `EU`, or signs, `NA` and `?` do not."""
    marks = set(filter(_NO_LABEL.fullmatch, names))
    for mark, peer in ("NA", "[A-Z]{2}"), ("?", r"\W"):
        if mark in marks and any(re.fullmatch(peer, name) for name in names if name != mark):
            marks.remove(mark)
    return marks


def report_merged(spellings: Iterable[tuple[str, str]], where: object, what: str = "class") -> None:
    """Given pairs of a text and the name that it is read as, list the texts that share a name."""
    by_name: dict[str, dict[str, None]] = defaultdict(dict)
    for text, name in spellings:
        by_name[name][text] = None
    # Spaces and encodings are no different spelling.
    if visible := [list(each) for each in by_name.values() if len(set(map(clean_name, each))) > 1]:
        shown = "; ".join(format_list(texts) for texts in visible[:10])
        more = f"; and {len(visible) - 10:,} more" if len(visible) > 10 else ""
        warn(f"{where}: different spellings are read as one {what}: {shown}{more}")


def group_names(groups: np.ndarray, count: int, where: object) -> np.ndarray:
    """Whole numbers or text [N] or [N,1], as names [N]."""
    if groups.shape not in ((count,), (count, 1)):
        raise TorchcapsError(f"{where}: {count:,} images need as many groups, not {groups.shape}")
    values = enumerate(groups.ravel().tolist())
    return np.array([_name(value, f"{where}, index {i}", "group") for i, value in values])


def from_names(names: Iterable[str]) -> Labels:
    """One label for each image."""
    codes: dict[str, int] = {}
    values = np.fromiter((codes.setdefault(name, len(codes)) for name in names), np.int64)
    return Labels(values, tuple(codes))


def from_name_sets(sets: Sequence[Sequence[str]], where: object) -> Labels:
    """Any number of labels for each image."""
    flat = from_names(name for names in sets for name in names)
    rows = np.repeat(np.arange(len(sets)), [len(names) for names in sets])
    table = _empty_table(len(sets), len(flat.names), where)
    table[rows, flat.values] = True
    return Labels(table, flat.names)


def _empty_table(rows: int, columns: int, where: object) -> np.ndarray:
    limits.check_bytes(f"the table of labels of {where}", rows * columns, streamed=False)
    return np.zeros((rows, columns), bool)


def from_table(table: np.ndarray, names: Sequence[str]) -> Labels:
    """A column for each class: one-hot if every row has one mark, else multi-label."""
    one_hot = (table.sum(axis=1) == 1).all()
    return Labels(table.argmax(axis=1) if one_hot else table, tuple(names))


def from_array(array: np.ndarray, where: object) -> Labels:
    """Numbers or text [N] or [N,1], or zeros and ones [N,J]."""
    if array.ndim == 2 and 1 in array.shape[1:]:
        array = array[:, 0]
    if array.ndim == 2 and array.dtype.kind in "buif":
        wrong = np.flatnonzero(((array != 0) & (array != 1)).any(axis=1))
        if len(wrong):
            raise TorchcapsError(
                f"{where}, index {wrong[0]}: labels with a column for each class must be 0 or 1"
            )
        _check_class_count(array.shape[1], where)
        return from_table(array == 1, [str(column) for column in range(array.shape[1])])
    if array.ndim != 1 or array.dtype.kind not in "buifUSO":
        raise TorchcapsError(
            f"{where}: labels must be whole numbers or text, one for each image, "
            f"not {array.dtype} of shape {array.shape}"
        )
    if array.dtype.kind == "O":
        return from_names(_name(value, f"{where}, index {i}") for i, value in enumerate(array))
    distinct, first, codes = np.unique(array, return_index=True, return_inverse=True)
    _check_class_count(len(distinct), where)
    merged = from_names(
        _name(value, f"{where}, index {i}") for value, i in zip(distinct, first, strict=True)
    )
    if array.dtype.kind == "U":
        report_merged(((text, clean_name(text)) for text in distinct.tolist()), where)
    return Labels(merged.values[codes], merged.names)


def _name(value: object, where: str, what: str = "label") -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str) and value.strip():
        return clean_name(value)
    if isinstance(value, int | float | np.number | np.bool_) and float(value).is_integer():
        return str(int(value))
    raise TorchcapsError(f"{where}: the {what} {str(value)!r} is neither a whole number nor a name")


def renamed(found: Labels, names: Mapping[int, object]) -> Labels | None:
    """Labels 0, 1, 2… under the names of these numbers; None if some have no name of their own."""
    by_position = {str(position): clean_name(name) for position, name in names.items()}
    if len(set(by_position.values())) < len(names) or not set(found.names) <= set(by_position):
        return None
    return Labels(found.values, tuple(by_position[name] for name in found.names))


def _check_class_count(count: int, where: object) -> None:
    if count > limits.MAX_CLASSES:
        raise TorchcapsError(f"{where} has {count:,} classes; the limit is {limits.MAX_CLASSES:,}")


def class_list(labels: Labels, where: object) -> tuple[str, ...]:
    """The classes of a training set: numbers by value, other names in natural order."""
    if not labels.names:
        raise TorchcapsError(f"{where} has no labels")
    _check_class_count(len(labels.names), where)
    names = _usual_spellings(labels, where)
    if all(map(is_number, names)):
        return tuple(sorted(names, key=lambda name: (Decimal(name), name)))
    return tuple(sorted(names, key=natural_key))


def _usual_spellings(labels: Labels, where: object) -> list[str]:
    """Of names that are spelled alike, the commonest; all of them if letter case has a meaning."""
    spellings = defaultdict(list)
    for name in labels.names:
        spellings[spelling_key(name)].append(name)
    alike = [name for group in spellings.values() if len(group) > 1 for name in group]
    if not alike:
        return list(labels.names)
    if any(sum(map(_is_letter, group)) > 1 for group in spellings.values()):
        warn(f"{where}: labels that are spelled alike are separate classes: {format_list(alike)}")
        return list(labels.names)
    if all(len(name) == 2 and name.isalpha() for name in alike):  # as genotypes are
        raise TorchcapsError(
            f"{where}: {format_list(alike, 10)} could be spellings of one class, or several; "
            "spell them the same, or give them names that differ in more than letter case"
        )
    uses = Counter((labels.values.nonzero()[1] if labels.several else labels.values).tolist())
    merit = {name: (uses[code], -len(name), name) for code, name in enumerate(labels.names)}
    return [max(group, key=merit.__getitem__) for group in spellings.values()]


def _is_letter(name: str) -> bool:
    return len(name) == 1 and name.isalpha()


def encode(
    labels: Labels, classes: Sequence[str], task: Task, where: Callable[[int], str]
) -> np.ndarray:
    """Labels in the form that the task has them, matched to the `classes` by name."""
    places = class_places(labels.names, classes)
    values = labels.values
    for code in np.flatnonzero(places < 0):
        rows = np.flatnonzero(values[:, code] if labels.several else values == code)
        if len(rows):
            raise TorchcapsError(
                f"{where(int(rows[0]))} has the label {labels.names[code]!r}, "
                f"which is not among the training classes: {format_list(classes, 12)}"
            )
    if not labels.several and not task.multi_label:
        return places[values]
    table = _empty_table(len(values), len(classes), where(0))
    rows, codes = np.nonzero(values) if labels.several else (np.arange(len(values)), values)
    table[rows, places[codes]] = True
    if task.multi_label:
        return table
    counts = table.sum(axis=1)
    if (counts != 1).any():
        row = int(np.flatnonzero(counts != 1)[0])
        raise TorchcapsError(
            f"{where(row)} has {counts[row]} labels, but the classes are learned one to an image"
        )
    return table.argmax(axis=1)


def class_places(names: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """Each name's class, or −1: spelled exactly, or else the only one like `Cat` or `07`."""
    exact = {clean_name(name): place for place, name in enumerate(classes)}
    loose = defaultdict(list)
    for name, place in exact.items():
        loose[spelling_key(name)].append(place)
    places, present, taken = [], set(names), []
    for name in names:
        alike = loose[spelling_key(name)]
        if _is_letter(name) or len(alike) > 1:  # beside a, A is another class
            alike = [place for place in alike if classes[place] not in present]
        if name not in exact and len(alike) == 1:
            taken.append(f"{name} as {classes[alike[0]]}")
        places.append(exact.get(name, alike[0] if len(alike) == 1 else -1))
    if taken:
        warn(
            f"some labels are read as a class that is spelled differently: {format_list(taken, 10)}"
        )
    return np.array(places, np.int64)
