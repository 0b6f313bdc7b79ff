"""Running a user's registrations. Only the user names such code, never a run folder."""

import sys
import traceback
from functools import cache
from importlib import import_module, metadata
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from torchcaps.errors import TorchcapsError
from torchcaps.messages import warn

_entry_points = cache(lambda: iter(metadata.entry_points(group="torchcaps")))


def load_entry_points() -> None:
    """Imports, once each, what installed packages list in the entry-point group `torchcaps`."""
    for entry in _entry_points():
        try:
            entry.load()
        except Exception as error:  # One broken package must not stop every command.
            warn(f"the entry point {entry.name} ({entry.value}) is left out: {_cause(error)}")


def import_plugin(target: str) -> None:
    """Imports a Python file or, as `python -m` would find it, a module."""
    path = Path(target)
    is_module = path.suffix != ".py" and all(part.isidentifier() for part in target.split("."))
    if not is_module and not (path.suffix == ".py" and path.is_file()):
        raise TorchcapsError(f"--import: {target} is neither a .py file nor a module's name")
    folder = str(Path.cwd() if is_module else path.resolve().parent)
    if folder not in sys.path:
        sys.path.append(folder)  # At the end, so that no file there hides an installed package.
    try:
        import_module(target) if is_module else _run_file(path.resolve())
    except Exception as error:
        raise TorchcapsError(f"--import {target} failed: {_cause(error)}") from error


def _run_file(path: Path) -> None:
    # Under its own name, a file such as `transformers.py` would take a library's place.
    spec = spec_from_file_location(f"_torchcaps_plugin_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)


def _cause(error: Exception) -> str:
    """The error, with the line of the imported file that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    places = [f" ({f.filename}, line {f.lineno})" for f in frames if f.name == "<module>"]
    return f"{type(error).__name__}: {error}{''.join(places[:1])}"
