"""From whatever `load_data` is given to its manifests."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchcaps.data.damage import without_unlabelled
from torchcaps.data.dataset import Data
from torchcaps.data.io.formats import has_input_suffix
from torchcaps.data.listing import SPLITS, Listing, split_named
from torchcaps.data.manifest import Manifests, with_notes
from torchcaps.data.request import Request
from torchcaps.data.sources import builtin, generated, memory
from torchcaps.data.sources.layouts import informed, read_listing
from torchcaps.data.sources.patients import settle_groups
from torchcaps.data_options import ReadingOptions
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


def open_source(source: Any, request: Request) -> Manifests:
    """Recognise a source and list its cases, without decoding their files."""
    found = _open(source, request, f"the {describe(source)}")
    if not isinstance(source, Data):
        found = without_unlabelled(found, request.class_names or ())
    return settle_groups(found, request)


def _open(source: Any, request: Request, title: str) -> Manifests:
    if isinstance(source, Data):
        return {name: memory.read_split(split, source) for name, split in source.splits.items()}
    if isinstance(source, str | os.PathLike):
        return _open_path_or_name(str(source), request)
    if isinstance(source, Mapping):
        return _open_mapping(source, request)
    if _are_columns(source):
        return {"train": memory.read_arrays(title, request, *source)}
    if isinstance(source, np.ndarray | torch.Tensor):
        raise TorchcapsError("images need their labels: pass the pair (images, labels)")
    if hasattr(source, "__getitem__") or hasattr(source, "__iter__"):
        return {"train": memory.read_dataset(source, title, request)}
    raise TorchcapsError(
        "data must be a path, a name, a pair (images, labels), a Dataset or a dict of splits, "
        f"not {type(source).__name__}"
    )


def _are_columns(source: Any) -> bool:
    """Whether this is (inputs, labels) or (inputs, labels, groups), and no list of cases."""
    if not isinstance(source, tuple | list) or len(source) not in (2, 3):
        return False
    last = source[-1]  # labels and groups are all of one kind, unlike an input and its label
    if isinstance(last, tuple | list) and len(last) == 2:
        return type(last[0]) is type(last[1]) and not has_input_suffix(str(last[0]), 2)
    return not isinstance(last, Mapping)


def _open_path_or_name(text: str, request: Request) -> Manifests:
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib raises on an unknown user)
    with reading(path):
        exists = bool(text) and path.exists()
    if exists:
        return read_listing(Listing(path), request)
    if text.casefold() in builtin.NAMES:
        return with_notes(builtin.read(text.casefold()), f"The named set {text.casefold()}.")
    if made := generated.parse(text):
        name, source = made
        # The other options are about the generated images, and not about their digits.
        reading_options = {key: getattr(request, key) for key in ReadingOptions.names()}
        own = Request(**reading_options, dims=request.dims, from_run=request.from_run)
        found = generated.read(name, _open_path_or_name(source, own), own)
        return with_notes(found, f"The set {name}, generated from {source}.")
    names = ", ".join([*builtin.NAMES, *generated.NAMES])
    raise TorchcapsError(f"{text!r} is neither a path that exists nor one of {names}")


def by_split_name(sources: Mapping[Any, Any]) -> dict[str, Any]:
    """A dict of splits under their usual names, and in their usual order."""
    given = {key: source for key, source in sources.items() if source is not None}
    named = {split_named(str(key)): source for key, source in given.items()}
    if not named or None in named or len(named) < len(given):
        raise TorchcapsError(
            f"a dict of splits has the keys {', '.join(SPLITS)}, "
            f"not {format_list(list(given)) or 'none'}"
        )
    return {split: named[split] for split in SPLITS if split in named}


def _open_mapping(sources: Mapping[Any, Any], request: Request) -> Manifests:
    found: Manifests = {}
    for split, source in by_split_name(sources).items():
        inner = _open(source, informed(request, found), f"the {split} split")
        if split not in inner and len(inner) > 1:
            raise TorchcapsError(f"{describe(source)} has several splits, but no {split} split")
        found[split] = inner[split] if split in inner else next(iter(inner.values()))
    return found
