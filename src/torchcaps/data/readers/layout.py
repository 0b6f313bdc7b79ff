"""Whether the folders in a folder are splits or classes."""

from collections.abc import Sequence
from pathlib import Path

from torchcaps.data.kinds import has_input_suffix
from torchcaps.data.labels import clean_name
from torchcaps.data.listing import entries, split_mentioned, split_named, words
from torchcaps.data.parts import ReadOptions
from torchcaps.data.readers import npz, table
from torchcaps.messages import format_list, warn

# Words that name a container or a further split, and hardly a class.
_GENERIC = {
    *("image", "images", "img", "imgs", "pictures", "photos", "files", "data", "dataset", "set"),
    *("unknown", "unlabeled", "unlabelled", "extra", "dev", "eval", "evaluation", "holdout"),
    *("pred", "predict", "prediction"),
}
_MAX_DEPTH = 4


def has_pictures(folder: Path, options: ReadOptions) -> bool:
    """Whether pictures lie directly in a folder, and nothing that could label them."""
    inner, files = entries(folder)
    split = split_mentioned(folder.name)
    tables = table.tables_among(files, options)
    if split and len(inner) == 1 and _only_wraps(inner[0], options):
        is_flat = has_pictures(inner[0], options)
    else:
        is_flat = any(has_input_suffix(file.name, options.dims) for file in files)
        is_flat = is_flat and not (split and _holds_a_set(files, options))
    if not is_flat:
        return False
    listing = [path for path in tables if table.lists_pictures(path, options)]
    if any(split != "test" or table.has_labels(path, options) for path in listing):
        return False
    return len(inner) < 2 or not split


def _holds_a_set(files: Sequence[Path], options: ReadOptions) -> bool:
    """Whether files that could each be one input are rather x.npy and y.npy, or one table."""
    if options.dims == 2:
        return False
    return any(map(npz.is_label_array, files)) or sum(map(table.is_table, files)) == 1


def _only_wraps(inner: Path, options: ReadOptions) -> bool:
    """Whether a split's only folder is no class: `test/test`, or Tiny ImageNet's `test/images`."""
    folder = inner.parent
    if inner.name == folder.name:
        return bool(split_named(folder.name))
    if split_mentioned(folder.name) == "train" or _own_words(inner):
        return False
    training = [f for f in entries(folder.parent)[0] if split_mentioned(f.name) == "train"]
    is_class = clean_name(inner.name) in (options.class_names or ())
    return not is_class and not any((f / inner.name).is_dir() for f in training)


def _own_words(folder: Path) -> tuple[str, ...]:
    """What is left of a folder's name without the words for splits and containers."""
    return tuple(w for w in words(folder.name) if not split_named(w) and w not in _GENERIC)


def _picture_depth(folder: Path, dims: int, limit: int = _MAX_DEPTH) -> int | None:
    """How many folders down the first picture lies."""
    inner, files = entries(folder)
    if any(has_input_suffix(file.name, dims) for file in files):
        return 0
    depths = (_picture_depth(one, dims, limit - 1) for one in (inner[:8] if limit else ()))
    return next((depth + 1 for depth in depths if depth is not None), None)


def are_classes(nested: Sequence[Path], inner: Sequence[Path], options: ReadOptions) -> bool:
    """Whether folders that mention a split and have subfolders are classes, as `freight train` is.

    They are splits if their names differ only in the split, or if no likely class lies beside them.
    """
    kinds = {(split_mentioned(folder.name), _own_words(folder)) for folder in nested}
    if len({own for _, own in kinds}) < len(kinds):
        return False
    if all(clean_name(folder.name) in (options.class_names or ()) for folder in inner):
        return True
    if any(_picture_depth(folder, options.dims) is None for folder in nested):
        return False
    peers = [f for f in inner if not split_mentioned(f.name) and not _GENERIC & {*words(f.name)}]
    depths = [depth for f in peers[:8] if (depth := _picture_depth(f, options.dims)) is not None]
    plain = [folder.name for folder in nested if not _own_words(folder)]
    if not plain or options.group_folders:
        return bool(depths) and (not plain or _picture_depth(nested[0], options.dims) == 1)
    if sum(depth > 0 for depth in depths) < 2:
        return False
    warn(
        f"{nested[0].parent}: {format_list(plain)} is taken for a class, like the folders beside "
        "it; if it is a split, name that folder itself"
    )
    return True
