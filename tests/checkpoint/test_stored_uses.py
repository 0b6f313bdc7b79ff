"""What users stored in each format, for each way of using torchcaps. None of it may break."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.networks import register_own_head

from torchcaps import create_model, load, save
from torchcaps.checkpoint import read_run
from torchcaps.comparison import compare
from torchcaps.training import evaluate, predict, train

FOLDERS = sorted((Path(__file__).parents[1] / "fixtures").glob("format_*_uses"))
RUNS = ["signals", "volumes", "backbone", "groups", "em", "own-head"]

pytestmark = pytest.mark.filterwarnings("ignore::torchcaps.TorchcapsWarning")


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def expected(request, tmp_path, monkeypatch):
    """What was asked for and what came of it, from within a copy of one format's folder."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    monkeypatch.setenv("TORCHCAPS_CACHE", str(tmp_path / "cache"))
    register_own_head()
    return json.loads(Path("expected.json").read_text())


def assert_answers(run, stored, tolerance):
    found = predict(run, stored["inputs"], progress=False)[:6]
    scores = [list(each["scores"].values()) for each in found]
    np.testing.assert_allclose(scores, stored["scores"], rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_gives_its_answers_and_finds_its_data(expected, name):
    assert_answers(name, expected["runs"][name], 1e-5)
    result = evaluate(name, split="all", progress=False)
    assert (result["accuracy"], result["data_changed"]) == (expected["runs"][name]["all"], False)


@pytest.mark.parametrize("name", RUNS)
def test_an_interrupted_run_ends_where_the_whole_one_did(expected, name):
    run = f"{name}-interrupted"
    first = read_run(run).metrics[0]
    resumed = train(out=run, resume=True, **expected["runs"][name]["train"])
    # A fresh start would have timed the first epoch anew.
    assert resumed.metrics[0]["step_seconds"] == first["step_seconds"]
    assert len(resumed.metrics) == 4
    # The further steps, on another processor perhaps, magnify its rounding.
    assert_answers(run, expected["runs"][name], 1e-3)


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_can_be_fine_tuned(expected, name):
    asked = expected["runs"][name]["train"]
    keywords = {key: asked.get(key) for key in ("data", "data_options", "device")}
    train(out="tuned", init=name, epochs=1, learning_rate=1e-9, progress=False, **keywords)
    before, after = read_run(name), read_run("tuned")
    assert after.options == after.options | before.options
    assert after.preprocessing == before.preprocessing


def test_an_own_network_keeps_its_head_when_it_is_saved_again_or_fine_tuned(expected):
    stored = expected["runs"]["own-head"]
    save(load("own-head"), "saved")
    assert_answers("saved", stored, 1e-5)
    train(data="bars.npz", out="tuned", init="saved", epochs=1, learning_rate=1e-9, progress=False)
    assert_answers("tuned", stored, 1e-4)
    assert create_model("own-head").network[2].routing.name == "class-attention"


def test_a_comparison_keeps_its_results_and_takes_another_seed(expected):
    keywords = expected["comparison"] | {"out": "comparison"}
    keywords["models"] = [tuple(row) for row in keywords["models"]]
    stored = json.loads(Path("comparison/results.json").read_text())
    weights = {path: path.read_bytes() for path in Path("comparison").rglob("model.safetensors")}
    again = compare(**keywords)
    for key in ("accuracy", "seconds", "parameters"):
        assert [row[key] for row in again["rows"]] == [row[key] for row in stored["rows"]]
    more = compare(**keywords, seeds=2)
    assert [len(row["runs"]) for row in more["rows"]] == [4, 4]
    first, *_, added = (read_run(run["path"]) for run in more["rows"][1]["runs"])
    assert added.options == first.options  # One row, one network.
    assert len(weights) == 4
    assert all(path.read_bytes() == content for path, content in weights.items())
