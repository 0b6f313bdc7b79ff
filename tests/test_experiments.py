"""The experiments record what they measure, and the page shows what they recorded."""

import importlib
import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from support.runs import TINY, bars

from torchcaps import create_model
from torchcaps.comparison.rows import resolve_rows
from torchcaps.data import load_data
from torchcaps.models import Output
from torchcaps.training import evaluate
from torchcaps.training.learner import Learner
from torchcaps.training.recipe import Augmentation

pytestmark = pytest.mark.filterwarnings("ignore::torchcaps.TorchcapsWarning")


@pytest.fixture(autouse=True)
def _experiments_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "experiments")


def test_the_results_page_is_built_from_the_recorded_figures():
    page = importlib.import_module("page")
    text = page.PAGE.read_text(encoding="utf-8")
    assert page.filled(text) == text, "run python experiments/page.py"
    assert page.filled(text.replace("| CapsNet | 9", "| CapsNet | 8")) == text


def recorded_by(script, tmp_path, monkeypatch, *arguments):
    places = ["--runs", str(tmp_path), "--results", str(tmp_path / "results.json")]
    monkeypatch.setattr("sys.argv", ["", *arguments, *places])
    script.main()
    return script.trials.figures.read(tmp_path / "results.json")


def test_a_run_is_trained_once_and_tuning_records_nothing(tmp_path, monkeypatch):
    mnist, data = importlib.import_module("mnist"), str(tmp_path / "bars.npz")
    (x, y), (x_test, y_test) = bars(60), bars(30, seed=1)
    np.savez(data, x_train=x, y_train=y, x_test=x_test, y_test=np.roll(y_test, 1))
    tiny = mnist.Comparison({"cnn-{seed}": ("cnn", TINY["cnn"])}, epochs=2, seeds=2)
    monkeypatch.setattr(mnist, "COMPARISONS", {"tiny": tiny, "other": mnist.Comparison({"a": "a"})})
    recorded = partial(recorded_by, mnist, tmp_path, monkeypatch, "--data", data)

    assert recorded("tiny", "--tune") == {}
    assert json.loads((tmp_path / "tuning/tiny/results.json").read_text())["count"] == 6
    found = recorded("tiny")
    assert list(found) == ["tiny/cnn-0", "tiny/cnn-1"] and found["tiny/cnn-1"]["epochs"] == 2
    assert found["tiny/cnn-1"]["test"] == evaluate(tmp_path / "tiny/1-cnn/seed-1")["accuracy"]
    monkeypatch.delattr(Learner, "step")
    assert recorded("tiny/cnn-{seed}") == found
    with pytest.raises(SystemExit, match="unknown run 'tiny/ccn': expected some of tiny, other"):
        recorded("tiny/ccn")


@pytest.mark.parametrize("name", ["mnist", "harder", "defaults"])
def test_every_recorded_figure_has_a_valid_comparison(name):
    script, names = importlib.import_module(name), set()
    recorded = script.trials.figures.read(script.trials.figures.FOLDER / f"{name}.json")
    for title, each in script.COMPARISONS.items():
        shared = dict(each.keywords)
        seeds, recipe = range(shared.pop("seeds", 1)), shared.pop("recipe", "default")
        resolve_rows(list(each.rows.values()), recipe, shared)  # Refuses any unknown key.
        names |= {f"{title}/{key.format(seed=seed)}" for key in each.rows for seed in seeds}
    assert recorded and recorded.keys() <= names


def test_each_harder_comparison_gets_its_data(tmp_path, monkeypatch):
    harder, given = importlib.import_module("harder"), {}
    monkeypatch.setattr(
        harder.trials, "_run", lambda name, _, __, data_of, ___: given.update({name: data_of(name)})
    )
    flags = ["--mnist", "digits", "--fashion", "clothes", "--cifar", "photos"]
    recorded_by(harder, tmp_path, monkeypatch, *flags)
    assert given == {
        "fashion": "clothes",
        "affnist": "generated-affnist:digits",
        "multimnist": "multimnist:digits",
        "cifar": "photos",
        "grid": "photos",
    }


def test_the_affnist_runs_train_on_shifts_alone():
    affnist = importlib.import_module("harder").COMPARISONS["affnist"]
    rows = resolve_rows(list(affnist.rows.values()), affnist.keywords["recipe"], {})
    assert len(rows) == 4 and "settings" not in affnist.keywords
    for row in rows:
        assert replace(row.read_recipe().augmentation, shift=0, fade=0) == Augmentation()


def test_a_run_with_two_labels_is_also_counted_by_its_two_highest_scores(tmp_path, monkeypatch):
    harder, digits = importlib.import_module("harder"), tmp_path / "digits.npz"
    (x, y), (x_test, y_test) = (bars(40, range(10), side=28, seed=seed) for seed in (0, 1))
    np.savez(digits, x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    tiny = harder.Comparison({"cnn": ("cnn", TINY["cnn"])}, minutes=0.001)
    monkeypatch.setattr(harder, "COMPARISONS", {"multimnist": tiny})
    recorded = recorded_by(harder, tmp_path, monkeypatch, "--mnist", str(digits))["multimnist/cnn"]
    scored = evaluate(tmp_path / "multimnist/1-cnn/seed-0")
    assert recorded["top_k_accuracy"] == scored["top_k_accuracy"]
    assert recorded["top_k_recall"] == scored["top_k_recall"] > 0


def test_the_defaults_record_each_run_s_peak_memory(tmp_path, monkeypatch):
    defaults = importlib.import_module("defaults")
    tiny = defaults.Comparison({"cnn": ("cnn", TINY["cnn"])}, epochs=1, memory=True)
    monkeypatch.setattr(defaults, "COMPARISONS", {"few": tiny})
    recorded = recorded_by(defaults, tmp_path, monkeypatch, "--data", "mnist-sample")
    assert recorded["few/cnn"]["peak_gb"] > 0.1
    assert [path.name for path in tmp_path.glob("few/*/seed-*")] == ["seed-0"]
    assert json.loads((tmp_path / "few/results.json").read_text())["count"] == 2000


def test_a_pair_of_photographs_is_scored_by_its_sides():
    photographs = importlib.import_module("photographs")
    model = create_model("pooled-head", (1, 16, 16), 2).eval()
    model.encoder = torch.nn.Identity()
    # Class 0 scores by the bright pixels, and class 1 by the dark ones.
    model._classify = lambda x: Output(torch.stack([x, -x], 1).relu().flatten(2).mean(2))
    model.familiarity = torch.nn.Identity()
    data = load_data((np.uint8([255, 0] * 4).repeat(256).reshape(8, 16, 16), [0, 1] * 4))
    for axis in photographs.LAYOUTS.values():
        images, classes = photographs.pairs(data.train, axis)
        scored = partial(photographs.two_objects, model, images - 0.5, axis=axis)
        assert scored(classes) == {"both": 1, "evidence": 1}
        assert scored(classes.flip(1))["evidence"] == 0
