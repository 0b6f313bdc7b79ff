"""The experiments record what they measure, and the page shows what they recorded."""

import importlib
import json
import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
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
    places = ["--runs", str(tmp_path), "--results", str(tmp_path / "figures.json")]
    monkeypatch.setattr("sys.argv", ["", *arguments, *places])
    script.main()
    return script.trials.figures.read(tmp_path / "figures.json")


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
    earlier = {name: each | {"test": 0.123} for name, each in found.items()}
    (tmp_path / "figures.json").write_text(json.dumps(earlier))
    assert recorded("tiny") == earlier and recorded("tiny", "--overwrite") == found
    with pytest.raises(SystemExit, match="unknown run 'tiny/ccn': expected some of tiny, other"):
        recorded("tiny/ccn")


@pytest.mark.parametrize("name", ["mnist", "harder", "defaults"])
def test_every_recorded_figure_has_a_valid_comparison(name):
    script, names = importlib.import_module(name), set()
    recorded = script.trials.figures.read(script.trials.figures.FOLDER / f"{name}.json")
    for title, each in script.COMPARISONS.items():
        shared = dict(each.keywords)
        seeds, recipe = range(shared.pop("seeds", 1)), shared.pop("recipe", "default")
        settings = shared.pop("settings", {})
        resolve_rows(list(each.rows.values()), recipe, settings | shared)  # Refuses unknown keys.
        names |= {f"{title}/{key.format(seed=seed)}" for key in each.rows for seed in seeds}
    assert recorded and recorded.keys() <= names


def test_the_harder_comparisons_build_the_networks_that_were_recorded(tmp_path, monkeypatch):
    """A network's size depends on its data's shape and on its options, so both are checked."""
    harder, given, flags = importlib.import_module("harder"), {}, []
    for flag, shape in {"mnist": (28, 28), "fashion": (28, 28), "cifar": (32, 32, 3)}.items():
        images = np.random.default_rng(0).integers(256, size=(40, *shape), dtype=np.uint8)
        np.savez(tmp_path / f"{flag}.npz", x=images, y=[f"{flag} {n % 10}" for n in range(40)])
        flags += [f"--{flag}", str(tmp_path / f"{flag}.npz")]
    monkeypatch.setattr(
        harder.trials, "_run", lambda name, _, __, data_of, ___: given.update({name: data_of(name)})
    )
    recorded_by(harder, tmp_path, monkeypatch, *flags)

    sizes = {}
    for title, each in harder.COMPARISONS.items():
        data = load_data(given[title])
        assert data.class_names[0].startswith("fashion") == (title == "fashion")
        rows = resolve_rows(list(each.rows.values()), each.keywords["recipe"], {})
        for key, row in zip(each.rows, rows, strict=True):
            options = row.sources.resolve(2).options
            with torch.device("meta"):
                model = create_model(row.model, data.preprocessing.shape, 10, **options)
            sizes[f"{title}/{key}"] = sum(weight.numel() for weight in model.parameters())
    recorded = harder.trials.figures.read(harder.trials.figures.FOLDER / "harder.json")
    assert sizes == {name: run["parameters"] for name, run in recorded.items()}


def test_the_affnist_runs_train_on_shifts_alone():
    affnist = importlib.import_module("harder").COMPARISONS["affnist"]
    rows = resolve_rows(list(affnist.rows.values()), affnist.keywords["recipe"], {})
    assert len(rows) == 4 and "settings" not in affnist.keywords
    for row in rows:
        assert replace(row.sources.resolve().augmentation, shift=0, fade=0) == Augmentation()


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
    model.familiarity = None
    data = load_data((np.uint8([255, 0] * 4).repeat(256).reshape(8, 16, 16), [0, 1] * 4))
    for axis in photographs.LAYOUTS.values():
        images, classes = photographs.pairs(data.train, axis)
        scored = partial(photographs.two_objects, model, images - 0.5, axis=axis)
        assert scored(classes) == {"both": 1, "evidence": 1}
        assert scored(classes.flip(1))["evidence"] == 0


def test_strokes_are_as_long_and_thick_as_stated_and_keep_the_digit():
    clutter, blank = importlib.import_module("clutter"), torch.zeros(400, 1, 28, 28)
    one = clutter.with_strokes(blank, 1, torch.Generator().manual_seed(0))
    whole = one[F.pad(one, [-1] * 4).sum((1, 2, 3)) == one.sum((1, 2, 3))]  # Not cut by an edge.
    assert whole.sum((1, 2, 3)).mean().item() == pytest.approx(6 * 2 + math.pi, abs=0.5)
    digits = load_data("mnist-sample").test.images(slice(8))
    spoilt = dict(clutter.conditions(digits))
    assert len(spoilt) == 7 and (spoilt["strokes 8"] >= spoilt["strokes 2"]).all()
    assert (spoilt["strokes 2"] >= digits).all() and spoilt["strokes 2"].sum() > digits.sum()


def test_the_clutter_s_share_is_read_from_the_capsules_that_it_moved(monkeypatch):
    clutter = importlib.import_module("clutter")
    couplings, evidence = torch.tensor(
        [[[1.0, 1, 1, 1], [3, 3, 1, 3]], [[2, 0, 0, 2], [1, 0, -2, 1]]]
    )
    capsules = torch.zeros(2, 1, 4, 2)
    capsules[1, 0, 2] = 1
    found = list(zip(capsules, couplings[:, None], evidence[:, None], strict=True))
    monkeypatch.setattr(clutter, "routed", lambda _, spoilt, __: found[spoilt])
    expected = {"couplings_clean": 0.25, "evidence_clean": 0, "couplings": 0.1, "evidence": 0.5}
    assert clutter.shares(None, False, True, None) == pytest.approx(expected)


def test_clutter_is_scored_for_each_row_against_its_unrouted_twin(tmp_path, monkeypatch):
    clutter, data = importlib.import_module("clutter"), tmp_path / "bars.npz"
    (x, y), (x_test, y_test) = bars(60), bars(30, seed=1)
    np.savez(data, x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    rows = {f"capsnet-{n}": ("capsnet", TINY["capsnet"] | {"iterations": n}) for n in (1, 3)}
    for name, value in {"ROWS": rows, "SEEDS": 2, "MINUTES": 0.002}.items():
        monkeypatch.setattr(clutter, name, value)
    plain, routed = recorded_by(clutter, tmp_path, monkeypatch, "--data", str(data)).values()
    table = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert routed["clean"] == {key: table[1][key] for key in clutter.trials.PAIRED}
    assert plain["evenness"] == pytest.approx(1) and plain["strokes 4"]["difference"] is None
    assert plain["strokes 4"]["couplings"] == pytest.approx(0.25)


def test_new_viewpoints_are_those_of_each_run_s_held_out_objects(tmp_path, monkeypatch):
    viewpoints, data = importlib.import_module("viewpoints"), tmp_path / "views.npz"
    angles = [(0, 0), (90, 0), (90, 315), (66, 63), (90, 180), (45, 270)]
    cases = [(label, number, *view) for label in (0, 1) for number in range(6) for view in angles]
    arrays = dict(
        zip(("labels", "instance", "polar_angle", "azimuth"), np.array(cases).T, strict=True)
    )
    # From behind, each class has the other's brightness.
    bright = arrays["labels"] != (arrays["azimuth"] == 180)
    np.savez(data, images=np.uint8(40 + 160 * bright).repeat(64).reshape(-1, 8, 8), **arrays)
    views = viewpoints.split_views(data)
    assert (len(views["familiar"][0]), len(views["new"][0]), len(set(views["new"][2]))) == (
        24,
        36,
        12,
    )

    rows = {"pooled-head": ("cnn", {"stem_channels": 8, "epochs": 40})}
    monkeypatch.setattr(viewpoints, "ROWS", rows)
    monkeypatch.setattr(viewpoints, "FOLDS", 2)
    found = recorded_by(viewpoints, tmp_path, monkeypatch, str(data))["pooled-head"]
    assert (found["familiar"]["accuracy"], found["new"]["accuracy"]) == (1, pytest.approx(2 / 3))
