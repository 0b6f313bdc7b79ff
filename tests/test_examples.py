"""The examples run as a user would run them, on less data, and learn."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def accuracy_of(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return float(re.search(r"test accuracy: (\S+)\n$", capsys.readouterr().out)[1])

    return run


def test_the_routed_stack(accuracy_of):
    assert accuracy_of("routed_stack.py", "--epochs", "1") > 0.8


def test_the_head_on_a_pretrained_resnet(accuracy_of):
    pytest.importorskip("transformers")
    hub = pytest.importorskip("huggingface_hub")
    try:
        for name in ("config.json", "model.safetensors"):
            hub.hf_hub_download("microsoft/resnet-50", name)
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    assert accuracy_of("resnet_head.py", "--images", "128", "--epochs", "10") > 0.5


def test_the_manual_shows_the_example_of_an_own_network_as_it_is():
    root = EXAMPLES.parent
    code = (root / "examples/own_network.py").read_text(encoding="utf-8").split("\n", 2)[2]
    assert code in (root / "docs/extending.md").read_text(encoding="utf-8")
