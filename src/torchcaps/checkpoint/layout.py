"""The files of a run folder, and their format version."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from torchcaps.errors import TorchcapsError
from torchcaps.files import replacing

FORMAT_VERSION = 1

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
    """The tensors and the notes of a file."""
    try:
        with safe_open(path, "pt") as file:
            notes = json.loads((file.metadata() or {}).get(_NOTES, '{"format_version": 1}'))
            check_version(path, notes)
            return {name: file.get_tensor(name) for name in file.keys()}, notes  # noqa: SIM118
    except OSError as error:
        raise TorchcapsError(f"{path} cannot be read: {error.strerror or error}") from error
    except (SafetensorError, json.JSONDecodeError) as error:
        raise TorchcapsError(f"{path} is damaged or cut short: {error}") from error


def check_version(path: Path, content: object) -> None:
    version = content.get("format_version") if isinstance(content, dict) else None
    if type(version) is not int or version < 1:
        raise TorchcapsError(f"{path} was not written by torchcaps: it has no format version")
    if version > FORMAT_VERSION:
        raise TorchcapsError(
            f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this "
            "torchcaps reads: upgrade torchcaps"
        )
