"""What differs on Windows, by imitation."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from torchcaps import TorchcapsError, files
from torchcaps._native import library

WINDOWS = SimpleNamespace(platform="win32")


def test_writing_waits_for_a_scanner_but_not_for_ever(tmp_path, monkeypatch):
    waits, replace, path = [], Path.replace, tmp_path / "run.json"

    def held_open(source, target):
        if sum(waits) < scan_seconds:
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(files, "sys", WINDOWS)
    monkeypatch.setattr(files, "time", SimpleNamespace(sleep=waits.append))
    monkeypatch.setattr(Path, "replace", held_open)
    scan_seconds = 2
    files.write_text(path, "first")
    scan_seconds = 60
    with pytest.raises(TorchcapsError, match="Access is denied"):
        files.write_text(path, "second")
    assert path.read_text() == "first"


def test_no_compiler_is_advised(monkeypatch):
    monkeypatch.setattr(library, "sys", WINDOWS)
    assert "Linux and macOS" in library._load().missing
