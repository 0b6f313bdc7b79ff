"""Which format a path holds."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from torchcaps.data.kinds import NOUNS, dims_advice, has_input_suffix, is_input_file
from torchcaps.data.labels import clean_name
from torchcaps.data.listing import dead_ends, entries, split_mentioned, split_named
from torchcaps.data.parts import RawSplits, ReadOptions
from torchcaps.data.readers import cifar, folders, idx, layout, mat, npz, table
from torchcaps.data.readers.files import add_split, by_split, suffix
from torchcaps.data.summary import note
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list, warn

_Reader = Callable[[Sequence[Path], ReadOptions], RawSplits]
_BINARY: tuple[tuple[Callable[[Path], bool], _Reader], ...] = (
    (idx.is_idx, lambda files, _: idx.read_folder(files)),
    (cifar.is_batch, lambda files, _: cifar.read(files)),
    (lambda path: suffix(path) in (".npz", ".npy"), npz.read),
    (lambda path: suffix(path) == ".mat", lambda files, _: mat.read(files)),
)
_ADVICE = {
    **dict.fromkeys((".zip", ".tar", ".tgz", ".xz", ".bz2", ".7z", ".rar"), "unpack it first"),
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "save the sheet as CSV"),
    **dict.fromkeys((".pkl", ".pickle", ".p", ".pt", ".pth"), "nothing is unpickled, so use NPZ"),
}
_EXPECTED = "a folder for each class, a CSV or TSV table, NPZ, IDX, CIFAR-10 or affNIST files"
_MAX_WRAPPERS = 8


def read(path: Path, options: ReadOptions) -> RawSplits:
    """The splits of a file or a folder."""
    return _read_folder(path, options, 0) if path.is_dir() else _read_file(path, options)


def _read_file(path: Path, options: ReadOptions) -> RawSplits:
    ending = suffix(path)
    if not path.is_file():
        raise TorchcapsError(f"{path} is a pipe or a device; data is read more than once")
    if table.is_table(path) or ending == ".txt":
        return table.read_file(path, options)
    if ending == ".npz":
        return npz.read([path], options)
    if ending in (".mat", ".bin"):
        (reader,) = (mat if ending == ".mat" else cifar).read([path]).values()
        return {"train": reader}
    if idx.is_idx(path):
        return idx.read_file(path, entries(path.parent)[1])
    if ending == ".npy":
        raise TorchcapsError(f"{path} is one array; name a folder that has x.npy and y.npy")
    if dims := next((n for n in (options.dims, 2, 3) if is_input_file(path, n)), None):
        raise TorchcapsError(f"{path} is one {NOUNS[dims]} without a label; expected {_EXPECTED}")
    raise TorchcapsError(f"{path} cannot be used: {_advice([path]) or f'expected {_EXPECTED}'}")


def _advice(files: Sequence[Path]) -> str:
    for path in files:
        if path.name.startswith("data_batch"):
            return f"{path.name} is a pickle, which is never loaded; use CIFAR-10's binary version"
        if suffix(path) in _ADVICE:
            return f"for {path.name}, {_ADVICE[suffix(path)]}"
    return ""


def _read_folder(root: Path, options: ReadOptions, depth: int) -> RawSplits:
    inner, files = entries(root)
    dims = options.dims
    if depth > _MAX_WRAPPERS:
        raise TorchcapsError(f"{root} is nested too deeply; is it a link to a folder above it?")
    if lost := [path for path in dead_ends(files) if not has_input_suffix(path.name, dims)]:
        warn(f"left out, because they are links that cannot be followed: {format_list(lost)}")
        files = [file for file in files if file not in lost]
    has_pictures = partial(layout.has_pictures, options=options)
    named = [folder for folder in inner if split_mentioned(folder.name) and not idx.is_idx(folder)]
    splits = [folder for folder in named if not has_pictures(folder)]
    others = [folder for folder in inner if folder not in named]
    has_classes = not splits and sum(map(has_pictures, others[:4] + named)) >= 2
    has_classes &= not all(split_named(folder.name) for folder in inner)

    sheets = table.tables_among(files, options)
    if chosen := table.labelling(sheets, options, [*splits, *others]):
        return _read_tables(chosen, sheets, splits, named, options, depth)
    if splits and layout.are_classes(splits, inner, options):
        splits, has_classes = [], True
    if not has_classes and not splits:
        for recognise, reader in _BINARY:
            if (found := list(filter(recognise, files))) and not _are_inputs(found, dims):
                _warn_unused(
                    [*sheets, *inner], "only its " + (suffix(found[0]) or "IDX") + " files"
                )
                return reader(found, options)
        if sheets:
            return table.read_folder(sheets, options)

    loose = [
        f for f in files if f in sheets or is_input_file(f, dims) or any(r(f) for r, _ in _BINARY)
    ]
    if splits:
        _warn_unused([*loose, *(f for f in inner if f not in splits)], "only its labelled splits")
        readers: RawSplits = {}
        for split, (folder,) in by_split(splits).items():
            add_split(readers, split, _read_folder(folder, options, depth + 1), folder)
        return readers
    if not inner or all(split_named(folder.name) for folder in inner):
        is_empty = not inner and not any(is_input_file(file, dims) for file in files)
        cause = "has no data" if is_empty else f"has {NOUNS[dims]}s but no labels"
        advice = (
            _advice(files) or f"expected {_EXPECTED}{dims_advice(files, dims) if is_empty else ''}"
        )
        raise TorchcapsError(f"{root} {cause}: {advice}")
    if listing := [path for path in sheets if table.lists_pictures(path, options)]:
        warn(
            f"of {root}, the folders {format_list([folder.name for folder in inner])} are read; "
            f"to take the labels from {listing[0].name!r} instead, give label_column"
        )
    _warn_unused([file for file in loose if file not in listing[:1]], "only its folders of classes")
    is_class = clean_name(inner[0].name) in (options.class_names or ())
    if len(inner) == 1 and not is_class and not has_pictures(inner[0]):
        return _read_folder(inner[0], options, depth + 1)  # as unpacking an archive leaves it
    return {"train": partial(folders.read, root, inner)}


def _are_inputs(files: Sequence[Path], dims: int) -> bool:
    """Whether these are many recordings or volumes, and not the arrays of a set."""
    are_alike = len(files) > 3 and all(has_input_suffix(file.name, dims) for file in files)
    return are_alike and not any(map(npz.is_label_array, files))


def _read_tables(
    chosen: Sequence[Path],
    sheets: Sequence[Path],
    labelled: Sequence[Path],
    named: Sequence[Path],
    options: ReadOptions,
    depth: int,
) -> RawSplits:
    """A folder's tables, and the labelled folders of any splits that the tables lack."""
    if options.dims != 1:  # there, the other tables are the recordings
        table.note_unused([path for path in sheets if path not in chosen])
    covered = {split_mentioned(path.name) or "train" for path in chosen}
    lacking = [folder for folder in labelled if split_mentioned(folder.name) not in covered]
    if "train" in covered:  # its rows may lead into any folder that has no table of its own
        lacking = [f for f in lacking if table.labelling(entries(f)[1], options)]
    is_partial = "train" not in covered and bool(lacking)
    readers = table.read_folder(chosen, options, by_name=is_partial)
    lacking = [folder for folder in lacking if split_mentioned(folder.name) not in readers]
    for split, (folder,) in by_split(lacking).items():
        add_split(readers, split, _read_folder(folder, options, depth + 1), folder)
    if unread := [f.name for f in named if split_mentioned(f.name) not in readers]:
        note(f"No split is made of {format_list(unread)}: only pictures in a table are read.")
    return readers


def _warn_unused(paths: Sequence[Path], used: str) -> None:
    if paths:
        warn(
            f"of {paths[0].parent}, {used} are read; "
            f"left out: {format_list([p.name for p in paths])}"
        )
