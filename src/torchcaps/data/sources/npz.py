"""Sets of NumPy arrays, paired and split by their names."""

import re
from collections.abc import Sequence
from pathlib import Path

from torchcaps.data import labels
from torchcaps.data.io.arrays import StoredArray, stored_arrays
from torchcaps.data.io.formats import has_input_suffix
from torchcaps.data.io.table import patient_headings
from torchcaps.data.listing import Listing, split_mentioned, split_named, suffix, words
from torchcaps.data.manifest import Manifest, Manifests, StatedGroups, with_notes
from torchcaps.data.request import Request
from torchcaps.data.sources.layouts import ARRAYS, register_layout, warn_others_unused
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list, notice, printable, warn

# The likeliest name comes first.
_IMAGE_WORDS = (
    *("images", "image", "imgs", "img", "x", "data", "inputs", "features"),
    *("signals", "signal", "series", "volumes", "volume", "scans", "arr0"),
)
_LABEL_WORDS = ("labels", "label", "y", "targets", "target", "arr1")
_CLASS_WORDS = ("classnames", "labelnames", "targetnames", "classes")
_GROUP_WORDS = ("groups", "group")

_Roles = dict[str, StoredArray]


def _role(key: str) -> tuple[str | None, str]:
    """The split that a key such as `x_train`, `xtest` or `val_images` names, and the rest."""
    spaced = re.sub(
        r"^([xy])(?=train|val|test)|(?<=train)(?=[xy]$)|(?<=test)(?=[xy]$)", r"\1 ", key
    )
    rest = [word for word in words(spaced) if not split_named(word) and word != "set"]
    return split_mentioned(spaced), "".join(rest)


def _best(roles: _Roles, names: Sequence[str]) -> StoredArray | None:
    return next((roles[name] for name in names if name in roles), None)


def _groups(roles: _Roles) -> StoredArray | None:
    names = list(roles)
    return _best(roles, [*_GROUP_WORDS, *(names[place] for place in patient_headings(names))])


def _by_split(arrays: Sequence[StoredArray]) -> dict[str, _Roles]:
    """By their keys, and else by the names of several files; under "" those of no split."""
    found: dict[str, _Roles] = {}
    are_apart = len({array.path for array in arrays}) > 1
    for array in arrays:
        split, role = _role(array.key)
        split = split or (split_mentioned(array.path.name) if are_apart else None)
        if (other := found.setdefault(split or "", {}).setdefault(role, array)) is not array:
            raise TorchcapsError(f"{other} and {array} compete for one split; name one file")
    return found


def _keys(arrays: Sequence[StoredArray]) -> str:
    return format_list([array.key for array in arrays], 12) or "none"


def is_label_array(path: Path) -> bool:
    """Whether a file is named like the labels that go with another array."""
    return suffix(path) == ".npy" and _role(path.stem)[1] in _LABEL_WORDS


def arrays_to_predict(path: Path, dims: int) -> list[StoredArray]:
    """A file's inputs, which are those of its test split if it has one."""
    arrays = stored_arrays(path, dims)
    splits = _by_split(arrays).items()
    found = {split: best for split, roles in splits if (best := _best(roles, _IMAGE_WORDS))}
    if "test" in found and len(found) > 1:
        notice("Of %s, only %r is read.", printable(path), found["test"].key)
        return [found["test"]]
    if not found and len(arrays) != 1:
        raise TorchcapsError(
            f"{path}: expected an array named x, images or like x_test; found {_keys(arrays)}"
        )
    return list(found.values()) or arrays


@register_layout(rank=ARRAYS)
def numpy_arrays(listing: Listing, request: Request) -> Manifests | None:
    """An NPZ file, or a folder of NPZ or NPY files such as `x_train.npy`."""
    files = [file for file in listing.files if suffix(file) in (".npz", ".npy")]
    are_alike = len(files) > 3 and all(has_input_suffix(f.name, request.dims) for f in files)
    if not files or (are_alike and not any(map(is_label_array, files))):  # each is one input
        return None
    if listing.is_file and suffix(listing.path) == ".npy":
        raise TorchcapsError(f"{listing} is one array; name a folder that has x.npy and y.npy")
    warn_others_unused(listing, f"{suffix(files[0])} files")
    arrays = [array for file in files for array in stored_arrays(file, request.dims)]
    by_split = _by_split(arrays)
    shared = by_split.get("", {})
    found: Manifests = {}
    used: set[StoredArray | None] = set()
    for split, roles in by_split.items():
        images, answers = _best(roles, _IMAGE_WORDS), _best(roles, _LABEL_WORDS)
        classes = _best(roles, _CLASS_WORDS) or _best(shared, _CLASS_WORDS)
        groups = _groups(roles)
        if split == "train" and not _best(shared, _IMAGE_WORDS):
            groups = groups or _groups(shared)
        if images and answers and (split or "train" not in by_split):
            found[split or "train"] = _manifest(images, answers, classes, groups, request)
            used |= {images, answers, classes, groups}
        elif images and split == "test":
            warn(f"{images} has no labels, so there is no test split")
        elif split and (images or answers):
            missing = "labels" if images else "images"
            raise TorchcapsError(f"{images or answers} has no array of {missing} to go with it")
    if not found:
        raise TorchcapsError(
            f"{files[0]}: expected arrays named x and y, images and labels, or like x_train and "
            f"train_images; found {_keys(arrays)}"
        )
    unused = [array for array in arrays if array not in used]
    return with_notes(found, f"Arrays not used: {_keys(unused)}.") if unused else found


def _manifest(
    images: StoredArray,
    answers: StoredArray,
    classes: StoredArray | None,
    groups: StoredArray | None,
    request: Request,
) -> Manifest:
    stack, found, group_names = images.stack(), labels.from_array(answers.whole(), answers), None
    if classes is not None:
        listed = labels.from_array(classes.whole(), classes)
        names = [listed.names[code] for code in listed.values] if not listed.several else []
        if named := labels.renamed(found, dict(enumerate(names))):
            found = named
        elif not set(found.names) <= set(names):
            warn(f"{classes} is not used: the labels are not positions in it, counted from 0")
    stated = None
    if groups is not None:
        if _role(groups.key)[1] not in _GROUP_WORDS:
            stated = StatedGroups(f"the array {groups.key!r}", says_patients=True)
        try:
            group_names = labels.group_names(groups.whole(), len(stack), groups)
        except TorchcapsError as error:
            if groups.shape() == (len(stack),) and request.groups is not False:
                raise TorchcapsError(f"{error}; mend it, or give --no-groups") from None
            # An array of this name may mean something else.
            warn(f"the {request.noun}s are read without groups: {error}")
            stated = None
    note = f"{request.noun.title()}s from {images}, labels from {answers.key!r}."
    return Manifest(
        title=str(images),
        inputs=stack,
        labels=found,
        groups=group_names,
        stated_groups=stated,
        notes=(note,),
    )
