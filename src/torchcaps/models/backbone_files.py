"""The files of a backbone, from a folder or from one revision on the Hugging Face hub.

They are fetched and read here, because `from_pretrained` may unpickle a file that a config names,
load an unmerged pull request, or send the model's name to a conversion service.
"""

import json
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Self

from safetensors.torch import load_file
from torch import Tensor

from torchcaps.errors import TorchcapsError

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")


@dataclass(frozen=True)
class BackboneFiles:
    """A folder, which has no revision, or a hub model at a commit."""

    name: str
    revision: str | None

    @classmethod
    def latest(cls, name: str) -> Self:
        path = Path(name).expanduser()
        if path.is_file() or (path.is_absolute() and not path.exists()):
            raise TorchcapsError(f"the backbone {name} is not a folder")
        config = cls(name, None)._required("config.json")
        # The hub's cache names each snapshot's folder after its commit.
        return cls(name, None if path.is_dir() else config.parent.name)

    def settings(self, file: str) -> dict[str, Any]:
        """The content of a JSON file; empty if the backbone has none."""
        path = self._find(file)
        return json.loads(path.read_bytes()) if path else {}

    def weights(self, named: str | None) -> dict[str, Tensor]:
        """Those of the usual files, or of the one that is `named` in the config."""
        for file in [named] if named else _WEIGHTS:
            if not self._find(self._safe(file)):
                continue
            is_index = file.endswith(".json")
            shards = set(self.settings(file)["weight_map"].values()) if is_index else {file}
            parts = (load_file(self._required(self._safe(shard))) for shard in shards)
            return {key: tensor for part in parts for key, tensor in part.items()}
        raise FileNotFoundError(f"It has no {named or _WEIGHTS[0]}.")

    def _safe(self, file: str) -> str:
        if not file.removesuffix(".index.json").endswith(".safetensors") or Path(file).name != file:
            raise ValueError(f"Its weights are in {file}.")
        return file

    def _required(self, file: str) -> Path:
        if (path := self._find(file)) is None:
            raise FileNotFoundError(f"It has no {file}.")
        return path

    def _find(self, file: str) -> Path | None:
        """None only if the file is known not to exist, which being offline does not show."""
        if (folder := Path(self.name).expanduser()).is_dir():
            return folder / file if (folder / file).is_file() else None
        hub, errors = import_module("huggingface_hub"), import_module("huggingface_hub.errors")
        if self.revision:  # A commit never changes, so the cache need not be checked with the hub.
            known = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
            if known is not None:
                return Path(known) if isinstance(known, str) else None
        try:
            return Path(hub.hf_hub_download(self.name, file, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            message = f"Its {file} is not cached, and the hub is out of reach."
            raise ConnectionError(message) from error
