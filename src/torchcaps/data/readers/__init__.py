"""One reader for each format, and the choice between them."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchcaps.data.listing import SPLITS, split_named
from torchcaps.data.parts import RawSplits, ReadOptions
from torchcaps.data.pictures import has_image_suffix
from torchcaps.data.readers import builtin, generated, memory, paths
from torchcaps.data.splits import Data
from torchcaps.data.summary import note
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list, reading


def describe(source: Any) -> str:
    """A source in a few words."""
    if isinstance(source, Data):
        return source.source
    if isinstance(source, str | os.PathLike):
        return str(source)
    if isinstance(source, Mapping):
        return ", ".join(f"{k}: {describe(v)}" for k, v in source.items() if v is not None)
    return "arrays" if isinstance(source, tuple | list) else type(source).__name__


def can_open(text: str) -> bool:
    """Whether this is a built-in name or a path that exists."""
    if text.casefold() in builtin.NAMES or os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111
        return True
    made = generated.parse(text)
    return made is not None and can_open(made[1])


def open_source(source: Any, options: ReadOptions, title: str = "") -> RawSplits:
    """Recognise a source and list its splits, without reading their images."""
    title = title or f"the {describe(source)}"
    if isinstance(source, Data):
        splits = {name: split for name in SPLITS if (split := getattr(source, name)) is not None}
        return {name: partial(memory.read_split, s, source) for name, s in splits.items()}
    if isinstance(source, str | os.PathLike):
        return _open_path_or_name(str(source), options)
    if isinstance(source, Mapping):
        return _open_mapping(source, options)
    if isinstance(source, tuple | list) and len(source) == 2 and not _is_item(source[0]):
        return {"train": partial(memory.read_pair, source[0], source[1], title)}
    if isinstance(source, tuple | list) and len(source) == 3 and _is_triple(source):
        return {"train": partial(memory.read_triple, source[0], source[1], source[2], title)}
    if isinstance(source, np.ndarray | torch.Tensor):
        raise TorchcapsError("images need their labels: pass the pair (images, labels)")
    if hasattr(source, "__getitem__") or hasattr(source, "__iter__"):
        return {"train": partial(memory.read_dataset, source, title)}
    raise TorchcapsError(
        "data must be a path, a name, a pair (images, labels), a Dataset or a dict of splits, "
        f"not {type(source).__name__}"
    )


def _is_item(value: Any) -> bool:
    """Whether this is an (image, label) of a list, and not the images of a pair."""
    return isinstance(value, tuple) and len(value) == 2 and type(value[0]) is not type(value[1])


def _is_triple(source: Any) -> bool:
    """Whether these are images, labels and groups, and not three items of a list."""
    if all(isinstance(item, tuple | list) and len(item) == 2 for item in source):
        first, second = source[2]
        return (
            type(first) is type(second) and np.isscalar(first) and not has_image_suffix(str(first))
        )
    return not isinstance(source[0], Mapping)


def _open_path_or_name(text: str, options: ReadOptions) -> RawSplits:
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib raises on an unknown user)
    with reading(path):
        exists = bool(text) and path.exists()
    if exists:
        return paths.read(path, options)
    if text.casefold() in builtin.NAMES:
        note(f"The named set {text.casefold()}.")
        return builtin.read(text.casefold())
    if made := generated.parse(text):
        name, source = made
        note(f"The set {name}, generated from {source}.")
        own = replace(options, shape=None, multi_label=None, class_names=None)
        digits = _open_path_or_name(source, own)
        return generated.read(name, {split: partial(read, own) for split, read in digits.items()})
    names = ", ".join([*builtin.NAMES, *generated.NAMES])
    raise TorchcapsError(f"{text!r} is neither a path that exists nor one of {names}")


def _open_mapping(sources: Mapping[Any, Any], options: ReadOptions) -> RawSplits:
    given = {key: source for key, source in sources.items() if source is not None}
    splits: RawSplits = {}
    for key, source in given.items():
        split = split_named(str(key))
        if split is None or split in splits:
            break
        inner = open_source(source, options, f"the {split} split")
        if split not in inner and len(inner) > 1:
            raise TorchcapsError(f"{describe(source)} has several splits, but no {split} split")
        splits[split] = inner.get(split) or next(iter(inner.values()))
    if not splits or len(splits) < len(given):
        raise TorchcapsError(
            f"a dict of splits has the keys {', '.join(SPLITS)}, "
            f"not {format_list(list(given)) or 'none'}"
        )
    return splits
