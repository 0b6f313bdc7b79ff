import warnings

import pytest

from torchcaps import TorchcapsWarning


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """No test touches the user's cache, or leaves this machine for a download."""
    folder = tmp_path_factory.mktemp("cache", numbered=True)
    monkeypatch.setenv("TORCHCAPS_CACHE", str(folder))
    monkeypatch.setenv("TORCHCAPS_MIRROR", "unreachable:")
    monkeypatch.delenv("TORCHCAPS_DATA_MEMORY_MB", raising=False)
    return folder


@pytest.fixture(autouse=True)
def no_unexpected_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", TorchcapsWarning)
        yield
