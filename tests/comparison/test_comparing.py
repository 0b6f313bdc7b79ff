"""`compare` trains rows alike, scores them on cases they never saw, and loses nothing."""

import csv
import json
import shutil
import signal
import time
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import balanced_accuracy_score
from support.runs import RECIPE, TINY, Command, assert_same_weights, bars, save_bars

from torchcaps import (
    TorchcapsError,
    TorchcapsWarning,
    cli,
    load,
    ops,
    register_model,
    register_routing,
)
from torchcaps.checkpoint import read_run
from torchcaps.checkpoint.digests import read_digests
from torchcaps.checkpoint.layout import read_tensors
from torchcaps.comparison import Row, compare
from torchcaps.comparison.tables import cells
from torchcaps.inference import evaluate
from torchcaps.inference.cases import open_cases
from torchcaps.inference.scoring import score
from torchcaps.nn import RoutingAlgorithm
from torchcaps.training.learner import Learner

pytestmark = pytest.mark.filterwarnings("ignore::torchcaps.TorchcapsWarning")

QUICK = {"epochs": 2, "batch_size": 16, "precision": "float32", "device": "cpu", "recipe": RECIPE}
FLAGS = [f"--{key.replace('_', '-')}={value}" for key, value in QUICK.items()]


@pytest.fixture(autouse=True)
def _linear(_own_registries):
    @register_model("linear")
    def linear(input_shape, num_classes, *, bias=True, broken=False):
        layer = torch.nn.Linear(int(np.prod(input_shape)), num_classes, bias)
        if broken:
            layer.weight.register_hook(lambda _: 1 / 0)
        return torch.nn.Sequential(torch.nn.Flatten(), layer)


def quick(models, data, out, **keywords):
    return compare(models, data, out=out, progress=False, **QUICK | keywords)


def lines(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def noise(count=60):
    """Nothing can be learned, so that a score depends on just which cases are held out."""
    return np.random.RandomState(0).randint(0, 255, (count, 12, 12), np.uint8), np.arange(count) % 3


def test_rows_share_their_splits_and_the_table_is_that_of_the_cases(tmp_path):
    rows = ["linear", ("linear", {"bias": False, "learning_rate": 0.1})]
    result = quick(rows, noise(), tmp_path, folds=3, seeds=2)
    first, second = result["rows"]
    assert (first["parameters"], second["parameters"]) == (435, 432)
    splits = [[read_digests(Path(run["path"])) for run in row["runs"]] for row in result["rows"]]
    for one, other in zip(*splits, strict=True):
        assert (len(one["train"]), len(one["validation"])) == (36, 4)
        assert all(np.array_equal(one[name], other[name]) for name in one)

    cases = lines(tmp_path / "cases.csv")
    assert len(cases) == len({(case["seed"], case["case"]) for case in cases}) == 120
    for row, line in zip(result["rows"], lines(tmp_path / "results.csv"), strict=True):
        accuracy = np.mean([case[row["model"]] == case["label"] for case in cases])
        assert row["accuracy"] == float(line["accuracy"]) == pytest.approx(accuracy)
        assert row["accuracy_interval"][0] < accuracy < row["accuracy_interval"][1]
    assert second["difference"] == pytest.approx(second["accuracy"] - first["accuracy"])
    assert (first["verdict"], second["verdict"]) == (None, "no clear difference")
    assert json.loads((tmp_path / "results.json").read_text()) == result


def test_held_out_labels_have_no_say_in_the_weights(tmp_path):
    images, labels = bars(30, seed=1)
    results = [
        quick(
            ["linear"], {"train": bars(), "test": (images, np.roll(labels, n))}, tmp_path / str(n)
        )
        for n in (0, 1)
    ]
    assert_same_weights(*(result["rows"][0]["runs"][0]["path"] for result in results))


def test_a_clear_difference_is_called_one(tmp_path):
    rows = [("linear", {"learning_rate": 1e-9}), "linear"]
    result = quick(rows, bars(90), tmp_path, folds=2, learning_rate=0.05, epochs=4)
    assert result["rows"][1]["verdict"] == "better"
    reverse = quick(rows[::-1], bars(90), tmp_path, folds=2, learning_rate=0.05, epochs=4)
    assert reverse["rows"][1]["verdict"] == "worse"


def test_labels_drawn_for_each_group_score_at_chance_only_with_groups(tmp_path):
    random = np.random.RandomState(0)
    groups = np.arange(80).repeat(6)
    images = 0.8 * random.rand(80, 16, 16)[groups] + 0.2 * random.rand(480, 16, 16)
    labels = random.permutation(np.arange(80) % 2)[groups]
    keywords = {"folds": 3, "epochs": 12, "learning_rate": 0.03, "batch_size": 32}
    keywords["settings"] = {"augmentation.shift": 0}
    [leaky] = quick(["linear"], (images, labels), tmp_path / "a", **keywords)["rows"]
    grouped = quick(["linear"], (images, labels, groups), tmp_path / "b", **keywords)
    low, high = grouped["rows"][0]["accuracy_interval"]
    assert low < 0.5 < high < 0.7 and grouped["group_count"] == 80
    assert leaky["accuracy_interval"][0] > 0.8
    assert len({(case["group"], case["fold"]) for case in lines(tmp_path / "b/cases.csv")}) == 80


@pytest.mark.parametrize("folds", [None, 2])
def test_each_run_is_evaluated_on_its_own_held_out_cases(tmp_path, monkeypatch, folds):
    for index, (image, label) in enumerate(zip(*noise(), strict=True)):
        folder = tmp_path / "here" / "photos" / f"class{label}" / f"patient{index % 15}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png")
    monkeypatch.chdir(tmp_path / "here")
    rows = ["linear", ("linear", {"image_size": 6})]
    result = quick(rows, "photos", "out", folds=folds, seed=3, data_options={"group_folders": True})
    assert [row["parameters"] for row in result["rows"]] == [435, 111]
    monkeypatch.chdir(tmp_path)
    shutil.move("here", "moved")
    for run in (run for row in result["rows"] for run in row["runs"]):
        scored = evaluate(Path("moved", run["path"]))
        for key in ("accuracy", "count", "roc_auc", "group_count"):
            assert scored[key] == run[key]
        assert scored["count"] < 40 and scored["data_changed"] is False
        assert scored["training_image_count"] == scored["training_group_image_count"] == 0


def test_a_backbone_goes_to_the_heads_and_scores_from_its_cache_as_evaluate_does(
    tmp_path, monkeypatch
):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setenv("TORCHCAPS_CACHE", str(tmp_path / "cache"))
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path / "backbone")
    data, keywords = save_bars(tmp_path / "bars.npz"), {"recipe": "default", "epochs": 1}
    rows = ["linear", ("pooled-head", {"backbone_size": (16, 16)})]
    result = quick(rows, data, tmp_path / "out", backbone=tmp_path / "backbone", **keywords)
    [run] = result["rows"][1]["runs"]
    recorded = read_run(run["path"])
    assert (
        recorded.options["backbone"] and recorded.training["recipe"]["augmentation"]["shift"] == 0
    )
    scores = read_tensors(recorded.path / "held_out.safetensors")[0]["scores"]
    torch.testing.assert_close(scores, score(load(recorded), open_cases(recorded).split))


def test_rows_train_for_equally_long_unless_one_says_otherwise(tmp_path):
    rows = [("linear", {"max_epochs": n}) for n in (1, 3)] + [("linear", {"epochs": 2})]
    result = quick(rows, bars(), tmp_path / "a", epochs=None, recipe="default")
    assert [row["epochs"] for row in result["rows"]] == [3, 3, 2]
    assert "These rows set their own length of training: linear:epochs=2." in result["notes"]
    timed = quick(rows[:2], bars(), tmp_path / "b", epochs=None, minutes=0.001)
    runs = [read_run(row["runs"][0]["path"]) for row in timed["rows"]]
    assert [run.training["recipe"]["minutes"] for run in runs] == [0.001, 0.001]


def test_a_killed_command_continues_to_the_same_result(tmp_path, capsys):
    data = save_bars(tmp_path / "bars.npz")
    rows = ["--model=cnn:hidden=8,epochs=1", "--model=cnn:hidden=16"]
    command = ["compare", *rows, "--option=stem_channels=2", f"--data={data}", "--folds=2", *FLAGS]
    command += ["--checkpoint-seconds=0", "--json", "--out"]
    cut, whole = tmp_path / "cut", tmp_path / "whole"
    killed = Command([*command, str(cut)], tmp_path / "log", signal_at=(3, signal.SIGKILL))
    assert killed.wait()[0] == -signal.SIGKILL
    runs = [read_run(cut / name / "seed-0-fold-1") for name in ("1-cnn", "2-cnn")]
    assert [run.training["finished"] for run in runs] == [True, False]

    assert cli.main([*command, str(cut)]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["count"] == 48 and "Resuming after step 3" in printed.err
    assert cli.main([*command, str(whole)]) == 0
    assert (cut / "cases.csv").read_text() == (whole / "cases.csv").read_text()
    assert_same_weights(cut / "2-cnn/seed-0-fold-1", whole / "2-cnn/seed-0-fold-1")


def test_rows_and_seeds_can_be_added_and_anything_else_is_refused(tmp_path, monkeypatch):
    [before] = quick(["linear"], noise(), tmp_path)["rows"]
    grown = quick([("linear", {"bias": False}), "linear"], noise(), tmp_path, seeds=2)
    assert grown["rows"][1]["runs"][0] == before["runs"][0]
    assert grown["rows"][0]["runs"][1]["path"] == str(tmp_path / "2-linear" / "seed-1")

    monkeypatch.delattr(Learner, "step")  # Nothing is trained or scored twice.
    monkeypatch.delattr("torchcaps.comparison.held_out.score")
    assert quick(["linear"], noise(), tmp_path)["rows"] == [before]
    images, labels = noise()
    for data, keywords, message in [
        (noise(), {"epochs": 3}, "another comparison: epochs was 2 and is 3"),
        (noise(), {"folds": 2}, "another comparison: folds was not given and is 2"),
        ((images, labels[::-1]), {}, "on other data"),
        ((images, labels, np.arange(60) // 2), {}, "on other data"),
        (noise(), {"data_options": {"image_size": 8}}, "on other data"),
    ]:
        with pytest.raises(TorchcapsError, match=message):
            quick(["linear"], data, tmp_path, **keywords)
    assert json.loads((tmp_path / "results.json").read_text())["rows"] == [before]


def test_a_changed_test_split_and_a_stranger_s_files_are_refused(tmp_path):
    quick(["linear"], {"train": bars(), "test": bars(9, seed=1)}, tmp_path / "a")
    with pytest.raises(TorchcapsError, match="on other data"):
        quick(["linear"], {"train": bars(), "test": bars(9, seed=2)}, tmp_path / "a")
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(TorchcapsError, match=r"holds results\.csv but no comparison"):
        quick(["linear"], bars(), tmp_path)


@pytest.mark.parametrize("place", [0, 1])
def test_a_failed_row_does_not_lose_the_others(tmp_path, capsys, place):
    rows = ["--model=linear", "--model=linear:bias=false"]
    rows.insert(place, "--model=linear:broken=true")
    data = save_bars(tmp_path / "bars.npz")
    assert cli.main(["compare", *rows, f"--data={data}", f"--out={tmp_path}", *FLAGS]) == 1
    printed = capsys.readouterr()
    assert "error: linear:broken=true failed in seed-0: ZeroDivisionError" in printed.err
    assert printed.out.splitlines()[1 + place].split() == ["linear:broken=true", "failed"]
    found = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [row["accuracy"] is None for row in found] == [index == place for index in range(3)]
    assert (found[2]["difference"] is None) == (place == 0)
    assert "ZeroDivisionError" in (tmp_path / "results.html").read_text()


def test_a_comparison_in_which_every_row_fails_still_says_why(tmp_path):
    with pytest.warns(TorchcapsWarning, match="failed in seed-0: ZeroDivisionError"):
        [row] = quick([("linear", {"broken": True})], bars(), tmp_path)["rows"]
    assert row["accuracy"] is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model=linear --folds=17", "17 images of each class, but the class 'bottom' has 16"),
        ("--model=linear --folds=1", "folds: expected a whole number that is at least 2"),
        ("--model=linear --seeds=0", "seeds: expected"),
        ("--model=linear --model=liner", "unknown model 'liner'"),
        ("--model=linear --model=linear", "the row linear is given twice"),
        ("--model=linear:bais=false", "in the row linear:bais=false: unknown key 'bais'"),
        ("--model=linear:bias", "--model: expected KEY=VALUE, received 'bias'"),
        ("--model=linear:bias=3", "in the row linear:bias=3: bias: expected true or false"),
        ("--model=linear:validation=0.5", "all rows have the same splits"),
        ("--model=linear --option=iterations=1", "none of the models has the option 'iterations'"),
        ("--model=linear --backbone=some", "none of the models has the option 'backbone'"),
        ("--model=linear --device=abacus", "abacus"),
    ],
)
def test_a_mistake_shows_before_anything_is_written(tmp_path, capsys, flags, message):
    places = [f"--data={save_bars(tmp_path / 'bars.npz')}", f"--out={tmp_path / 'out'}"]
    assert cli.main(["compare", *places, *flags.split()]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_too_few_groups_names_the_class(tmp_path):
    images, labels = bars()
    groups = np.where(labels == "top", "one", np.arange(48).astype(str))
    for folds in (None, 2):
        with pytest.raises(TorchcapsError, match="groups of each class, but the class 'top' has 1"):
            quick(["linear"], (images, labels, groups), tmp_path, folds=folds)


def test_a_row_s_values_may_hold_commas_and_shared_options_go_where_they_fit(tmp_path, capsys):
    row = "capsnet:decoder_hidden=4,6,channels=2,augmentation.flip=true,image-size=14x12"
    command = ["compare", "--model=linear", f"--model={row}", "--option=stem_channels=2", "--json"]
    data = save_bars(tmp_path / "bars.npz")
    assert cli.main([*command, f"--data={data}", f"--out={tmp_path}", *FLAGS]) == 0
    found = json.loads(capsys.readouterr().out)["rows"][1]
    run = read_run(found["runs"][0]["path"])
    options = [run.options[key] for key in ("decoder_hidden", "stem_channels", "input_shape")]
    assert found["model"] == row and options == [[4, 6], 2, [1, 14, 12]]
    assert run.training["recipe"]["augmentation"]["flip"]


def test_several_labels_count_as_right_together(tmp_path):
    images, labels = noise()
    several = np.stack([labels > 0, labels < 2], 1)
    [row] = quick(["linear"], (images, several), tmp_path, folds=2)["rows"]
    cases = lines(tmp_path / "cases.csv")
    assert {case["label"] for case in cases} == {"0", "1", "0|1"}
    assert row["accuracy"] == pytest.approx(np.mean([c["linear"] == c["label"] for c in cases]))


class Pixel(torch.nn.Module):
    """Names the class that one pixel says, or with None always the first, and learns nothing."""

    def __init__(self, place):
        super().__init__()
        self.place, self.idle = place, torch.nn.Parameter(torch.ones(()))

    def forward(self, images):
        says = 0 * images[:, 0, 0, 0] if self.place is None else images[:, 0, 0, self.place]
        return torch.stack([1 - says, says], 1) + 0 * self.idle


def test_naming_the_majority_is_not_better_and_is_marked(tmp_path, capsys):
    register_model("pixel")(lambda shape, classes, *, place=None: Pixel(place))
    labels = (np.arange(400) % 10 == 0).astype(int)
    images = np.random.RandomState(0).randint(0, 255, (400, 4, 4), np.uint8)
    images[:, 0, 0] = 255 * (labels | (np.arange(400) % 10 > 7))  # Finds all, at 80% accuracy.
    splits = {"x_train": images[:200], "y_train": labels[:200]}
    np.savez(data := tmp_path / "rare.npz", **splits, x_test=images[200:], y_test=labels[200:])
    rows, out = [("pixel", {"place": 0}), "pixel"], tmp_path / "out"
    result = quick(rows, data, out)
    first, second = result["rows"]
    assert (result["metric"], second["verdict"]) == ("balanced_accuracy", "worse")
    assert (first["collapsed"], second["collapsed"]) == (False, True)
    assert cells(result)[2][1:3] == ["90% (collapsed)", "50%"]
    assert "90% (collapsed)" in (out / "results.html").read_text()
    assert quick(rows, data, out, metric="roc-auc")["rows"][1]["difference"] == pytest.approx(
        -7 / 18
    )
    flags = ["--model=pixel:place=0", "--model=pixel", f"--data={data}", f"--out={out}", *FLAGS]
    assert cli.main(["compare", *flags, "--metric=accuracy"]) == 0
    printed = capsys.readouterr().out
    assert "better: +10 points" in printed and "balanced accuracy worse: -39 points" in printed


def test_each_metric_is_scikit_learn_s(tmp_path):
    images, labels = noise()
    labels[:15] = 0
    [row] = quick(["linear"], (images, labels), tmp_path, folds=3, seeds=2, metric="roc-auc")[
        "rows"
    ]
    assert row["roc_auc"] == pytest.approx(np.mean([run["roc_auc"] for run in row["runs"]]))
    true, said = zip(
        *((case["label"], case["linear"]) for case in lines(tmp_path / "cases.csv")), strict=True
    )
    assert row["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(true, said))
    with pytest.raises(TorchcapsError, match="use --metric roc-auc"):
        quick(
            ["linear"],
            (images, np.eye(3, dtype=bool)[labels] | (labels == 0)[:, None]),
            tmp_path / "a",
            metric="balanced-accuracy",
        )


def register_mine(width=4, activation=torch.relu, dropout=0.0, scale=1.0, rate=1e-2, noisy=False):
    """Each keyword stands for an edit to the user's file."""

    class Mine(torch.nn.Module):
        def __init__(self, shape, classes):
            super().__init__()
            self.one, self.two = torch.nn.Linear(144, width), torch.nn.Linear(width, classes)
            self.one.weight.data *= np.random.default_rng().random() if noisy else scale

        def forward(self, x):
            hidden = activation(self.one(x.flatten(1)))
            return self.two(torch.nn.functional.dropout(hidden, dropout, self.training))

    register_model("mine", recipes={"default": {"learning_rate": rate}})(
        lambda shape, classes: Mine(shape, classes)
    )


def forget_networks(folder):
    record = json.loads((folder / "comparison.json").read_text())
    del record["networks"]
    (folder / "comparison.json").write_text(json.dumps(record))


@pytest.mark.parametrize(
    ("edit", "identified"),
    [
        *[({"width": 8}, known) for known in (True, False)],
        *[({"activation": torch.tanh}, known) for known in (True, False)],
        ({"activation": lambda x: x.relu().detach()}, True),
        ({"dropout": 0.5}, True),
        ({"scale": 0.5}, True),
        *[({"rate": 1e-3}, known) for known in (True, False)],
    ],
)
def test_an_edited_network_is_trained_anew_and_its_old_runs_are_kept(tmp_path, edit, identified):
    def folder(**edits):
        register_mine(**edits)
        [row] = quick(["mine"], noise(), tmp_path, recipe="default", epochs=1)["rows"]
        return Path(row["runs"][0]["path"]).parent.name

    assert folder() == "1-mine"
    if not identified:
        forget_networks(tmp_path)
    assert [folder(**edit), folder(**edit), folder()] == ["2-mine", "2-mine", "1-mine"]


def test_a_further_seed_keeps_the_defaults_that_its_row_began_with(tmp_path):
    def recipes(seeds):
        [row] = quick(["linear"], noise(), tmp_path, seeds=seeds)["rows"]
        return [read_run(run["path"]).training["recipe"] for run in row["runs"]]

    recipes(1)
    forget_networks(tmp_path)
    record = json.loads((path := tmp_path / "1-linear/seed-0/run.json").read_text())
    record["training"]["recipe"]["augmentation"]["noise"] = 0.125  # As by an earlier release.
    path.write_text(json.dumps(record))
    for _ in range(2):
        assert [each["augmentation"]["noise"] for each in recipes(2)] == [0.125, 0.125]


def test_a_network_that_ignores_the_seed_still_continues(tmp_path):
    register_mine(noisy=True)
    assert quick(["mine"], noise(), tmp_path) == quick(["mine"], noise(), tmp_path)


@pytest.mark.parametrize("identified", [True, False])
def test_one_table_never_stands_on_two_backbones(tmp_path, monkeypatch, identified):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setenv("TORCHCAPS_CACHE", str(tmp_path / "cache"))

    def folder(seed, activation):
        torch.manual_seed(seed)
        config = transformers.ResNetConfig(
            embedding_size=4, hidden_sizes=[8], depths=[1], hidden_act=activation
        )
        transformers.AutoModel.from_config(config).save_pretrained(tmp_path / "backbone")
        rows, keywords = (
            [("pooled-head", {"backbone_size": (16, 16)})],
            {"recipe": "default", "epochs": 1},
        )
        result = quick(rows, bars(), tmp_path / "out", backbone=tmp_path / "backbone", **keywords)
        if not identified:
            forget_networks(tmp_path / "out")
        return Path(result["rows"][0]["runs"][0]["path"]).parent.name[0]

    backbones = [(0, "relu"), (1, "relu"), (0, "gelu"), (0, "relu")]
    assert [folder(*each) for each in backbones] == ["1", "2", "3", "1"]


def test_the_first_row_is_not_charged_for_compiling(tmp_path, monkeypatch):
    clock, compiled = time.perf_counter, set()
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 1000 * len(compiled))

    @register_model("compiled")
    def build(shape, classes, *, bias=True):
        network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(144, classes, bias))
        network.register_forward_hook(
            lambda layer, _, out: compiled.add(layer.training) if len(out) > 3 else None
        )
        return network

    rows = quick(["compiled", ("compiled", {"bias": False})], noise(), tmp_path)["rows"]
    assert len(compiled) == 2 and rows[0]["seconds"] < 1000


def test_a_failed_write_advises_what_compare_can_do(tmp_path, monkeypatch):
    def full(path, *_):
        raise TorchcapsError(f"cannot write {path}: No space left on device")

    monkeypatch.setattr("torchcaps.checkpoint.layout.write_tensors", full)
    error = quick(["linear"], noise(), tmp_path)["rows"][0]["error"]
    assert "repeat the command" in error and "--resume" not in error


def test_names_stay_text(tmp_path):
    name = '=1+1</title><script>alert("x")</script>\x1b[2J'
    images, labels = bars(classes=("=a", "<b>"))
    quick(["linear", Row("linear", {"bias": False}, name)], (images, labels), tmp_path)
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed((tmp_path / "results.html").read_text(encoding="utf-8"))
    assert "svg" in tags and "script" not in tags
    assert texts.count(name.replace("\x1b", r"\x1b")) == 3
    assert lines(tmp_path / "results.csv")[1]["model"] == f"'{name}"
    assert {case["label"] for case in lines(tmp_path / "cases.csv")} == {"'=a", "<b>"}
    assert f"'{name}" in lines(tmp_path / "cases.csv")[0]


def test_a_new_row_does_not_stand_beside_one_with_earlier_defaults(tmp_path):
    quick(["linear"], noise(), tmp_path)
    forget_networks(tmp_path)
    record = json.loads((path := tmp_path / "1-linear/seed-0/run.json").read_text())
    record["training"]["recipe"]["batch_norm"] = "running"
    path.write_text(json.dumps(record))
    with pytest.raises(TorchcapsError, match="earlier release's defaults"):
        quick(["linear", ("linear", {"bias": False})], noise(), tmp_path)
    assert quick(["linear"], noise(), tmp_path)["rows"][0]["error"] is None


def test_a_row_whose_turn_had_not_come_takes_the_earlier_defaults(tmp_path):
    rows = ["linear", ("linear", {"bias": False})]
    quick(rows, noise(), tmp_path)
    forget_networks(tmp_path)
    shutil.rmtree(tmp_path / "2-linear")
    record = json.loads((path := tmp_path / "1-linear/seed-0/run.json").read_text())
    record["training"]["recipe"]["batch_norm"] = "running"
    path.write_text(json.dumps(record))
    for _ in range(2):
        [run] = quick(rows, noise(), tmp_path)["rows"][1]["runs"]
        assert read_run(run["path"]).training["recipe"]["batch_norm"] == "running"


@pytest.mark.parametrize("folds", [None, 3])
def test_splits_that_divided_copies_are_not_continued(tmp_path, folds):
    copies = tuple(np.repeat(each, 4, axis=0) for each in noise(15))
    quick(["linear"], copies, tmp_path, folds=folds, groups=False)
    for path in tmp_path.glob("*/seed-*/run.json"):  # As format 1 is read.
        record = json.loads(path.read_text())
        record["training"]["data"]["grouping"] = "named"
        path.write_text(json.dumps(record))
    with pytest.raises(TorchcapsError, match="copies that they also trained on"):
        quick(["linear"], copies, tmp_path, folds=folds)
    assert not quick(["linear"], copies, tmp_path, folds=folds, groups=False)["rows"][0]["error"]


def test_an_edited_routing_in_a_built_in_network_is_trained_anew(tmp_path):
    gain = [1.0]

    @register_routing("mine")
    class Mine(RoutingAlgorithm):
        def forward(self, u, weight, **_):
            votes = torch.einsum("bik,ijkd->bijd", u, weight)
            return ops.squash(gain[0] * votes.sum(1)), None, torch.ones_like(votes[..., 0])

    row, folders = ("capsnet", TINY["capsnet"] | {"routing": "mine"}), []
    for gain[0] in 1.0, 1.0, 2.0:
        [found] = quick([row], noise(), tmp_path, epochs=1)["rows"]
        folders.append(Path(found["runs"][0]["path"]).parent.name)
    assert folders == ["1-capsnet", "1-capsnet", "2-capsnet"]


def test_a_frozen_encoder_that_every_build_shares_is_left_alone(tmp_path):
    encoder = torch.nn.Sequential(torch.nn.BatchNorm2d(1), torch.nn.Flatten()).requires_grad_(False)
    register_model("shared")(lambda _, J: torch.nn.Sequential(encoder, torch.nn.Linear(144, J)))
    before = {name: tensor.clone() for name, tensor in encoder.state_dict().items()}
    assert quick(["shared"], noise(), tmp_path)["rows"][0]["error"] is None
    torch.testing.assert_close(dict(encoder.state_dict()), before, rtol=0, atol=0)
