"""NumPy's `.npz` and `.npy` files, streamed and never unpickled."""

import io
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from torchcaps.data import labels, limits
from torchcaps.data.listing import split_mentioned, split_named, words
from torchcaps.data.parts import (
    ArraySplit,
    RawSplit,
    RawSplits,
    ReadOptions,
    array_chunks,
    check_counts,
    index_name,
    stream_chunks,
)
from torchcaps.data.pixels import check_numeric
from torchcaps.data.readers.files import suffix
from torchcaps.data.summary import note
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list, reading, warn

# The likeliest name comes first.
_IMAGE_WORDS = (
    *("images", "image", "imgs", "img", "x", "data", "inputs", "features"),
    *("signals", "signal", "series", "volumes", "volume", "scans", "arr0"),
)
_LABEL_WORDS = ("labels", "label", "y", "targets", "target", "arr1")
_CLASS_WORDS = ("classnames", "labelnames", "targetnames", "classes")
_GROUP_WORDS = ("groups", "group")
_MAX_HEADER_BYTES = 10_000


@dataclass(frozen=True)
class StoredArray:
    """An `.npy` file, or a member of an `.npz` file."""

    path: Path
    member: str | None = None
    dims: int = 2

    @property
    def key(self) -> str:
        """The array's name."""
        return Path(self.member or self.path).stem

    def __str__(self) -> str:
        return f"{self.path} ({self.key})" if self.member else str(self.path)

    @contextmanager
    def opened(
        self, *, streamed: bool
    ) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype]]:
        """The file at its data, with the shape, whether it is column-major, and the type."""
        if self.member is None:
            with reading(self), self.path.open("rb") as file:
                yield file, *_header(file, self, self.path.stat().st_size, streamed, self.dims)
            return
        with _archive(self.path) as archive, archive.open(self.member) as member:
            size = min(
                archive.getinfo(self.member).file_size,
                self.path.stat().st_size * limits.DEFLATE_RATIO,
            )
            yield member, *_header(member, self, size, streamed, self.dims)

    def chunks(self, *, streamed: bool = True) -> Iterator[np.ndarray]:
        """The rows in batches."""
        with self.opened(streamed=streamed) as (file, shape, column_major, dtype):
            if column_major:
                columns = list(stream_chunks(file, shape[::-1], dtype, self))
                yield from array_chunks(np.concatenate(columns).T)
            else:
                yield from stream_chunks(file, shape, dtype, self)

    def shape(self) -> tuple[int, ...]:
        """As the header declares it."""
        with self.opened(streamed=True) as (_, shape, _, _):
            return shape

    def whole(self) -> np.ndarray:
        """All of the array."""
        return np.concatenate(list(self.chunks(streamed=False)))


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with reading(path), zipfile.ZipFile(path) as archive:
            yield archive
    except (RuntimeError, UnicodeError) as error:  # encrypted, or packed by an unknown method
        raise TorchcapsError(f"{path} cannot be unpacked: {error}") from error


def _header(
    file: IO[bytes], where: object, available: int, streamed: bool, dims: int
) -> tuple[tuple[int, ...], bool, np.dtype]:
    magic = file.read(8)
    if len(magic) < 8 or not magic.startswith(np.lib.format.MAGIC_PREFIX):
        raise TorchcapsError(f"{where} is not a NumPy array")
    is_first_version = magic[6] == 1
    length = file.read(2 if is_first_version else 4)
    text = file.read(min(int.from_bytes(length, "little"), _MAX_HEADER_BYTES))
    parse = (
        np.lib.format.read_array_header_1_0
        if is_first_version
        else np.lib.format.read_array_header_2_0
    )
    try:
        shape, column_major, dtype = parse(io.BytesIO(length + text))
    except Exception as error:  # the header is a Python literal, and fails in many ways
        raise TorchcapsError(f"{where} has a damaged header") from error
    if dtype.hasobject:
        raise TorchcapsError(
            f"{where} holds pickled Python objects, which are never loaded. Save it as numbers or "
            "text: labels with .astype(str), and images of mixed sizes as picture files."
        )
    if dtype.kind not in "buifUS" or not dtype.itemsize:
        raise TorchcapsError(f"{where} holds neither real numbers nor text, but {dtype}")
    size = limits.check_array(
        where, shape, dtype.itemsize, streamed=streamed and not column_major, dims=dims
    )
    if size > available:
        raise TorchcapsError(f"{where} is cut short: it declares {size:,} bytes of data")
    return shape, column_major, dtype


def _role(key: str) -> tuple[str | None, str]:
    """The split that a key such as `x_train`, `xtest` or `val_images` names, and the rest."""
    spaced = re.sub(
        r"^([xy])(?=train|val|test)|(?<=train)(?=[xy]$)|(?<=test)(?=[xy]$)", r"\1 ", key
    )
    rest = [word for word in words(spaced) if not split_named(word) and word != "set"]
    return split_mentioned(spaced), "".join(rest)


def _best(arrays: dict[str, StoredArray], names: Sequence[str]) -> StoredArray | None:
    return next((arrays[name] for name in names if name in arrays), None)


def is_label_array(path: Path) -> bool:
    """Whether a file is named like the labels that go with another array."""
    return suffix(path) == ".npy" and _role(path.stem)[1] in _LABEL_WORDS


def to_predict(path: Path, dims: int) -> list[StoredArray]:
    """An NPZ file's inputs: those of its test split, if it has one."""
    with _archive(path) as archive:
        arrays = [StoredArray(path, name, dims) for name in archive.namelist()]
    by_split: dict[str | None, dict[str, StoredArray]] = {}
    for array in arrays:
        split, role = _role(array.key)
        by_split.setdefault(split, {})[role] = array
    found = {s: best for s, roles in by_split.items() if (best := _best(roles, _IMAGE_WORDS))}
    chosen = [found["test"]] if "test" in found else list(found.values())
    if not chosen and len(arrays) != 1:
        raise TorchcapsError(
            f"{path}: expected an array named x, images or like x_test; "
            f"found {format_list([array.key for array in arrays], 12) or 'none'}"
        )
    if len(chosen) < len(found):
        note(f"Of {path}, only {chosen[0].key!r} is read.")
    return chosen or arrays


def read(files: Sequence[Path], options: ReadOptions) -> RawSplits:
    """The arrays in some files, paired and split by their keys and else by the files' names."""
    arrays: list[StoredArray] = []
    for path in files:
        if suffix(path) == ".npy":
            arrays.append(StoredArray(path, None, options.dims))
            continue
        with _archive(path) as archive:
            arrays += [StoredArray(path, name, options.dims) for name in archive.namelist()]
    by_role: dict[str, dict[str, StoredArray]] = {}
    for array in arrays:
        split, role = _role(array.key)
        split = split or (split_mentioned(array.path.name) if len(files) > 1 else None)
        other = by_role.setdefault(split or "", {}).setdefault(role, array)
        if other is not array:
            raise TorchcapsError(f"{other} and {array} compete for one split; name one file")

    splits: RawSplits = {}
    used: set[StoredArray | None] = set()
    for split, roles in by_role.items():
        images, answers = _best(roles, _IMAGE_WORDS), _best(roles, _LABEL_WORDS)
        shared = by_role.get("", {})
        classes = _best(roles, _CLASS_WORDS) or _best(shared, _CLASS_WORDS)
        groups = _best(roles, _GROUP_WORDS)
        if split == "train" and not _best(shared, _IMAGE_WORDS):
            groups = groups or _best(shared, _GROUP_WORDS)
        if images and answers and (split or "train" not in by_role):
            splits[split or "train"] = partial(_read_pair, images, answers, classes, groups)
            used |= {images, answers, classes, groups}
            note(f"{options.kind.title()}s from {images}, labels from {answers.key!r}.")
        elif images and split == "test":
            warn(f"{images} has no labels, so there is no test split")
        elif split and (images or answers):
            missing = "labels" if images else "images"
            raise TorchcapsError(f"{images or answers} has no array of {missing} to go with it")
    if not splits:
        raise TorchcapsError(
            f"{files[0]}: expected arrays named x and y, images and labels, or like x_train and "
            f"train_images; found {format_list([array.key for array in arrays], 12) or 'none'}"
        )
    if unused := [array for array in arrays if array not in used]:
        note(f"Arrays not used: {format_list([array.key for array in unused], 12)}.")
    return splits


def _read_pair(
    images: StoredArray,
    answers: StoredArray,
    classes: StoredArray | None,
    groups: StoredArray | None,
    options: ReadOptions,
) -> RawSplit:
    with images.opened(streamed=True) as (_, shape, _, dtype):
        check_numeric(dtype, images)
    with answers.opened(streamed=False) as (_, label_shape, _, _):
        check_counts(f"{images} with {answers.key}", shape[0], label_shape[0])
    found = labels.from_array(answers.whole(), answers)
    if classes is not None:
        listed = labels.from_array(classes.whole(), classes)
        names = [listed.names[code] for code in listed.values] if not listed.several else []
        if named := labels.renamed(found, names):
            found = named
        elif not set(found.names) <= set(names):
            warn(f"{classes} is not used: the labels are not positions in it, counted from 0")
    raw = ArraySplit(str(images), found, index_name, [images.path], images.chunks, options)
    if groups is not None:
        try:
            raw.groups = labels.group_names(groups.whole(), shape[0], groups)
        except TorchcapsError as error:  # an array of this name may mean something else
            warn(f"the images are read without groups: {error}")
    return raw
