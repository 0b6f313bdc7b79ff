"""The experiments record what they measure, and the page shows what they recorded."""

import importlib
import json
from pathlib import Path

import pytest
from support.runs import save_bars

from torchcaps.training import evaluate


@pytest.fixture(autouse=True)
def _experiments_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "experiments")


def test_the_results_page_is_built_from_the_recorded_figures():
    page = importlib.import_module("page")
    text = page.PAGE.read_text(encoding="utf-8")
    assert page.filled(text) == text, "run python experiments/page.py"
    assert page.filled(text.replace("| CapsNet | 9", "| CapsNet | 8")) == text


def test_a_run_is_trained_once_and_tested_once(tmp_path, monkeypatch):
    mnist = importlib.import_module("mnist")
    data, results = str(save_bars(tmp_path / "bars.npz")), tmp_path / "results.json"
    flags = "--model cnn --epochs 2 --option stem_channels=2"
    monkeypatch.setattr(mnist, "TRIALS", {"tiny/cnn": flags, "other/cnn": "--no-such-flag"})
    command = ["", "tiny", "--data", data, "--runs", str(tmp_path), "--results", str(results)]

    def recorded(*more):
        monkeypatch.setattr("sys.argv", [*command, *more])
        mnist.main()
        return json.loads(results.read_text())

    tuned = recorded("--tune")["tiny/cnn"]
    assert (tuned["flags"], tuned["epochs"], "test" in tuned) == (flags, 2, False)
    monkeypatch.delattr(mnist.trials, "train")
    expected = {"tiny/cnn": tuned | {"test": evaluate(tmp_path / "tiny/cnn", data)["accuracy"]}}
    assert recorded() == expected
    monkeypatch.delattr(mnist.trials, "evaluate")
    assert recorded() == expected
    command.insert(1, "tiny/ccn")
    with pytest.raises(SystemExit, match="unknown run 'tiny/ccn': expected some of other, "):
        recorded()
