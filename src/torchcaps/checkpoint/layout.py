"""The files of a run folder, and their format version."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from torchcaps.errors import TorchcapsError
from torchcaps.files import read_text, replacing
from torchcaps.messages import reading

FORMAT_VERSION = 2  # `migration.py` brings older records up to it.

RECORD = "run.json"
WEIGHTS = "model.safetensors"
METRICS = "metrics.jsonl"
STATE = "resume.safetensors"
DIGESTS = "digests.safetensors"
REPORT = "report.html"

# One key, because safetensors orders several at random and equal runs should be equal files.
_NOTES = "torchcaps"


def write_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> None:
    """Writes tensors, with JSON `notes` in the file's header."""
    plain, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        plain[name] = tensor.clone() if storage in storages else tensor  # As for tied weights.
        storages.add(storage)
    header = json.dumps({"format_version": FORMAT_VERSION, **notes})
    with replacing(path) as temporary:
        save_file(plain, temporary, {_NOTES: header})


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the notes of a file. One that another program wrote has no notes."""
    with reading(path), safe_open(path, "pt") as file:
        header = (file.metadata() or {}).get(_NOTES)
        notes = _versioned(path, header) if header else {}
        return {name: file.get_tensor(name) for name in file.keys()}, notes  # noqa: SIM118


def read_json(path: Path) -> dict[str, Any]:
    """A record of any format that this torchcaps reads, as it is stored."""
    with reading(path):
        return _versioned(path, read_text(path))


def _versioned(path: Path, text: str) -> dict[str, Any]:
    content = json.loads(text)
    version = content.get("format_version") if isinstance(content, dict) else None
    if type(version) is not int or version < 1:
        raise TorchcapsError(f"{path} was not written by torchcaps: it has no format version")
    if version > FORMAT_VERSION:
        raise TorchcapsError(
            f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this "
            "torchcaps reads: upgrade torchcaps"
        )
    return content
