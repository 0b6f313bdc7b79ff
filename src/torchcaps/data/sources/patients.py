"""The groups that data states unasked: which of them can be patients, and saying so."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from torchcaps.data.io.table import is_missing, simplified
from torchcaps.data.labels import clean_name
from torchcaps.data.listing import CONTAINER_WORDS
from torchcaps.data.manifest import Manifest, Manifests, StatedGroups, with_notes
from torchcaps.data.request import Request
from torchcaps.messages import format_list

PATIENT_FOLDER = re.compile(r"\b(patient|subject|sub)[-_ ]?[0-9]+(?=[/\\])", re.IGNORECASE)
_YEAR = re.compile("(19[5-9]|20[0-4])[0-9]")
_PLACEHOLDERS = ("anonymous", "anonymized", "anonymised", "anon", "unknown", "")


def settle_groups(found: Manifests, request: Request) -> Manifests:
    """Keep and announce the stated groups, or drop them. One split alone may hold too few."""
    stated = {split: each for split, each in found.items() if each.stated_groups}
    if not stated:
        return found
    sources = [each.stated_groups for each in stated.values() if each.stated_groups]
    origin = " and ".join(dict.fromkeys(source.origin for source in sources))
    written = {split: _written(each) for split, each in stated.items()}
    names = list(dict.fromkeys(name for each in written.values() for name in each if name))
    patients = {name.casefold(): name for name in reversed(names) if not is_placeholder(name)}
    if any(source.says_patients for source in sources):
        are_patients = len(patients) > 1
    else:  # such as left and right in every class, or one folder around each class
        are_patients = len(patients) > 2 and _divide_a_class(stated)
        are_patients = are_patients and not all(map(_YEAR.fullmatch, patients))
    if request.groups is False or not are_patients:
        plain = found | {
            split: replace(each, groups=None, hints=each.groups) for split, each in stated.items()
        }
        note = f"No groups are made of {origin}, since {format_list(names)} cannot be the patients."
        return plain if request.groups is False or not names else with_notes(plain, note)
    grouped = dict(found)
    for split, each in stated.items():
        groups = [patients.get(name.casefold(), "") for name in written[split]]  # "" is no group
        grouped[split] = replace(each, groups=np.array(groups))
    return with_notes(grouped, f"Groups are taken from {origin}; --no-groups turns that off.")


def inner_folders(routes: Sequence[Sequence[str]]) -> tuple[np.ndarray, StatedGroups]:
    """Of paths from a class's folder on, the outermost level with enough names to be patients."""
    inner = [  # `cat/cat` and `cat/images` merely wrap their class
        [clean_name(f) for f in way[1:-1] if f != way[0] and f.casefold() not in CONTAINER_WORDS]
        for way in routes
    ]
    depths = range(max(1, *map(len, inner)))
    levels = [[each[min(d, len(each) - 1)] if each else "" for each in inner] for d in depths]
    classes = [way[0] for way in routes]
    likely = (each for d, each in enumerate(levels) if _may_be_patients(each, classes, d > 0))
    names = next(likely, levels[0])
    return np.array(names), StatedGroups("the folders inside the classes", says_patients=False)


def _may_be_patients(names: Sequence[str], classes: Sequence[str], is_deep: bool) -> bool:
    """Deep folders that every class has alike are cameras or views, unless they say otherwise."""
    found = set(names) - {""}
    in_every_class = len({*zip(names, classes, strict=True)}) == len(found) * len(set(classes))
    says_so = all(PATIENT_FOLDER.match(f"{name}/") for name in found)
    is_setting = is_deep and in_every_class and not says_so
    return len(found) > 2 and not is_setting and not all(map(_YEAR.fullmatch, found))


def _written(manifest: Manifest) -> list[str]:
    assert manifest.groups is not None
    return list(manifest.groups.tolist())


def is_placeholder(name: str) -> bool:
    return is_missing(name) or simplified(name) in _PLACEHOLDERS


def _divide_a_class(manifests: Manifests) -> bool:
    """Whether, within some split, a class has several groups."""
    for each in manifests.values():
        if each.labels is None or each.labels.several:
            return True
        pairs = set(zip(each.labels.values.tolist(), _written(each), strict=True))
        if len(pairs) > len(each.labels.names):
            return True
    return False
