"""benchmarks/gpu.py, as far as it runs without a card."""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from torchcaps.cli.app import main

ROOT = Path(__file__).parents[1]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(sys, "argv", ["gpu.py"])
    return import_module("gpu")


def test_without_a_card_it_says_so(script, monkeypatch, capsys):
    monkeypatch.setattr(script, "describe_backends", lambda: {"triton": {"reason": "no card"}})
    with pytest.raises(SystemExit, match=r"Nothing was checked or timed.*NVIDIA GPU.*no card"):
        script.main()
    assert not capsys.readouterr().out


def test_a_failed_part_is_shown_and_the_others_go_on(script, capsys):
    parts = {"One": lambda: script.python("-c", "exit('out of memory')"), "Two": lambda: "fine"}
    assert script.summarise(parts) == ["One"]
    assert re.search(r"(?s)out of memory.*## Two\n\nfine.*Failed: One", capsys.readouterr().out)


def test_skipped_tests_do_not_pass(script, monkeypatch):
    done = subprocess.CompletedProcess([], 0, "ss\n2 skipped in 0.1s\n")
    monkeypatch.setattr(script, "python", lambda *_: done)
    with pytest.raises(script.FailedError, match="2 skipped"):
        script.tests()


def test_a_training_becomes_a_row(script, monkeypatch):
    def in_this_process(_, __, *arguments):
        assert not main(list(arguments))
        return subprocess.CompletedProcess([], 0, "", "")

    monkeypatch.setattr(script, "python", in_this_process)
    flags = "--device", "cpu", "--epochs", "1", "--image-size", "8", "--option", "stem_channels=2"
    row = script.training(["cnn"], ["reference"], *flags).splitlines()[-1]
    assert re.fullmatch(r"\| cnn \| reference \| [\d.]+ \| [\d,]+ \| [\d.]+% \|", row)
