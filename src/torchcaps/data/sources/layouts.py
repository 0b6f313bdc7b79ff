"""The registry of layouts, and the one way in which a path becomes manifests."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from torchcaps.data.io.formats import dims_advice, has_input_suffix, is_input_file
from torchcaps.data.listing import SPLITS, Listing, dead_ends, split_mentioned, suffix
from torchcaps.data.manifest import Manifest, Manifests
from torchcaps.data.request import Request
from torchcaps.errors import TorchcapsError
from torchcaps.messages import NOUNS, format_list, warn

Layout = Callable[[Listing, Request], Manifests | None]
_Layout = TypeVar("_Layout", bound=Layout)
_Entry = TypeVar("_Entry", Path, Listing)

# The order in which layouts are asked. Folders that clearly are splits or classes win over the
# arrays and tables beside them, and those win over any other folders.
OWN, TABLE_OF_LABELS, CLEAR_FOLDERS, ARRAYS, TABLES, ANY_FOLDERS = range(6)
LAYOUTS: list[tuple[int, Layout]] = []

_ADVICE = {
    **dict.fromkeys((".zip", ".tar", ".tgz", ".xz", ".bz2", ".7z", ".rar"), "unpack it first"),
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "save the sheet as CSV"),
    **dict.fromkeys((".pkl", ".pickle", ".p", ".pt", ".pth"), "nothing is unpickled, so use NPZ"),
}
_EXPECTED = (
    "expected a folder for each class, a CSV or TSV table, NPZ, IDX, CIFAR-10 or affNIST files"
)


def register_layout(*, rank: int = OWN) -> Callable[[_Layout], _Layout]:
    """Makes a way of arranging labelled files known to `load_data` and every command.

    Decorate a function `read(listing, request)`. It returns None for a path that is not arranged
    in its way, and otherwise a `Manifest` under each of "train", "validation" and "test" that the
    path has.

    Args:
        rank: Layouts are asked from the lowest rank up. The built-in ones have 1 to 5.
    """

    def register(layout: _Layout) -> _Layout:
        LAYOUTS.append((rank, layout))
        LAYOUTS.sort(key=lambda entry: entry[0])
        return layout

    return register


def read_listing(listing: Listing, request: Request) -> Manifests:
    """The splits of a file or a folder, by the first layout that knows it."""
    if listing.is_file and not listing.path.is_file():
        raise TorchcapsError(f"{listing} is a pipe or a device; data is read more than once")
    others = [file for file in listing.files if not has_input_suffix(file.name, request.dims)]
    if lost := dead_ends(others):
        warn(f"left out, because they are links that cannot be followed: {format_list(lost)}")
        listing.files = [file for file in listing.files if file not in lost]
    for _, layout in LAYOUTS:
        if (found := layout(listing, request)) is not None:
            return found
    raise TorchcapsError(f"{listing} {_why_unknown(listing, request)}")


def _why_unknown(listing: Listing, request: Request) -> str:
    advice = next(filter(None, map(_advice, listing.files)), None)
    if listing.is_file:
        dims = next((n for n in (request.dims, 2, 3) if is_input_file(listing.path, n)), None)
        cause = f"is one {NOUNS[dims]} without a label" if dims else "cannot be used"
    elif listing.folders or any(is_input_file(file, request.dims) for file in listing.files):
        cause = f"has {request.noun}s but no labels"
    else:
        return f"has no data: {advice or _EXPECTED + dims_advice(listing.files, request.dims)}"
    return f"{cause}: {advice or _EXPECTED}"


def _advice(path: Path) -> str | None:
    if path.name.startswith("data_batch"):
        return f"{path.name} is a pickle, which is never loaded; use CIFAR-10's binary version"
    return f"for {path.name}, {_ADVICE[suffix(path)]}" if suffix(path) in _ADVICE else None


def by_split(entries: Sequence[_Entry], *, numbered: bool = False) -> dict[str, list[_Entry]]:
    """Group files or folders by the split in their names; training, if they mention none.

    A split has one entry, or with `numbered`, several whose names differ only in their digits.
    """
    groups: dict[str, list[_Entry]] = {split: [] for split in SPLITS}
    for entry in entries:
        groups[split_mentioned(entry.name) or "train"].append(entry)
    for split, group in groups.items():
        names = [entry.name for entry in group]
        if len({re.sub("[0-9]+", "", name) for name in names} if numbered else names) > 1:
            raise TorchcapsError(
                f"{group[0].parent} has several candidates for the {split} split: "
                f"{format_list(names)}. Name the one to use, or move the others."
            )
    return {split: group for split, group in groups.items() if group}


def numbered_files(
    listing: Listing, files: Sequence[Path], read: Callable[[Sequence[Path]], Manifest]
) -> Manifests | None:
    """The splits of a listing's batches, if it has any. A single file is no split by its name."""
    if not files:
        return None
    warn_others_unused(listing, f"{suffix(files[0])} files")
    groups = {"train": list(files)} if listing.is_file else by_split(files, numbered=True)
    return {split: read(group) for split, group in groups.items()}


def informed(request: Request, found: Manifests) -> Request:
    """The request for further splits, whose labels are read in the light of the first one's."""
    labels = next((found[split].labels for split in SPLITS if split in found), None)
    if labels is None:
        return request
    several = labels.several if request.multi_label is None else request.multi_label
    return replace(request, class_names=request.class_names or labels.names, multi_label=several)


def read_splits(
    entries: Sequence[_Entry],
    read: Callable[[_Entry, Request], Manifests],
    request: Request,
    found: Manifests | None = None,
) -> Manifests:
    """Add to what was `found` the files or folders that are each named after a split."""
    found = dict(found or {})
    for split, (entry,) in by_split(entries).items():
        inner = read(entry, request if split == "train" else informed(request, found))
        if len(inner) == 1:
            inner = {split: next(iter(inner.values()))}
        if (split != "train" and len(inner) > 1) or found.keys() & inner.keys():
            raise TorchcapsError(f"{entry} is named after one split, but holds {', '.join(inner)}")
        found |= inner
    return found


def warn_unused(listing: Listing, unused: Sequence[Path | Listing], used: str) -> None:
    """Name what could be data too, but lies beside that which is read."""
    if unused:
        names = format_list([entry.name for entry in unused])
        warn(f"of {listing}, only its {used} are read; left out: {names}")


def warn_others_unused(listing: Listing, used: str) -> None:
    """Name the tables and the folders that lie beside a set of arrays."""
    tables = [file for file in listing.files if suffix(file) in (".csv", ".tsv", ".tab")]
    warn_unused(listing, [*tables, *listing.folders], used)
