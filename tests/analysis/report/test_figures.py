import json
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from support.analysis import labelled_noise, linear, noise, own, saved, tiny
from support.runs import bars, tiny_command, train_tiny

from torchcaps import TorchcapsError, create_model
from torchcaps.analysis import make_report
from torchcaps.analysis.report.budget import Budget, multiply_adds, plan
from torchcaps.analysis.report.sampling import choose
from torchcaps.cli import main
from torchcaps.tasks import task_for
from torchcaps.training import evaluate

NAMES = ["a", "b", "c"]
DATA = labelled_noise(30, NAMES)


def varied(multi_label=False):
    """A CNN whose answers differ from image to image."""
    model = tiny("cnn", multi_label=multi_label)
    model.classes.weight.data *= 1e4
    model.classes.bias.data -= model(noise(30)).logits.mean(0).detach()
    return model


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("run"), varied(), names=NAMES)


def test_the_figures_are_those_of_evaluate(run):
    found, expected = make_report(run, DATA, samples=30), evaluate(run, DATA)
    assert found["mistakes"]["confusion"] == expected["confusion_matrix"]
    assert 0 < found["mistakes"]["accuracy"]["run"] == expected["accuracy"] < 1
    assert found["robustness"]["accuracy"]["run"]["noise"][0] == expected["accuracy"]
    assert found["evaluation"]["run"] | found["data"] == expected | {"source": ANY}


def test_the_least_familiar_are_those_of_the_lowest_top_score(tmp_path):
    model = varied()
    top = model(noise(30)).scores.amax(1)
    model.familiarity_threshold = top.sort().values[2:4].mean().item()
    found = make_report(saved(tmp_path, model, names=NAMES), DATA, samples=1)["familiarity"]
    assert [each["index"] for each in found["least_familiar"]] == top.argsort()[:8].tolist()
    assert [each["familiar"] for each in found["least_familiar"]] == [False] * 3 + [True] * 5
    assert (found["measure"], found["unfamiliar_count"]) == ("highest score", 3)


def test_a_measure_of_familiarity_that_was_never_fitted_gives_way_to_the_top_score(tmp_path):
    model = create_model("pooled-head", (1, 16, 16), 3, stem_channels=4).eval()
    found = make_report(saved(tmp_path, model, names=NAMES), DATA, samples=1)["familiarity"]
    assert found["measure"] == "highest score"
    assert found["least_familiar"][0]["familiarity"] == found["least_familiar"][0]["score"] > 0


def test_a_run_is_read_by_its_own_options_and_compared_on_the_same_labels(tmp_path):
    images, labels = bars(24)
    rows = [",".join(["label", "site", *(f"pixel{index}" for index in range(144))])]
    for image, label, site in zip(images, labels, np.roll(labels, 1), strict=True):
        rows.append(",".join([label, site, *map(str, image.ravel())]))
    (table := tmp_path / "table.csv").write_text("\n".join(rows))
    run = tmp_path / "run"
    assert main([*tiny_command(run, table, "pooled-head"), "--label-column", "site"]) == 0
    found, scored = make_report(run, split="all", samples=1), evaluate(run, split="all")
    assert found["evaluation"]["run"]["confusion_matrix"] == scored["confusion_matrix"]
    example = found["evidence"]["examples"][0]
    assert example["labels"] == [labels[example["index"] - 1]]
    assert found["data"]["training_image_count"] == 24 and found["familiarity"]["measure"] == "own"
    other = train_tiny(tmp_path / "other", "cnn", table)
    with pytest.raises(TorchcapsError, match="other cases or labels"):
        make_report(other, compare=run, samples=1)


def test_a_costly_network_takes_fewer_images_unless_they_are_asked_for():
    usual = plan([create_model("capsnet")], None)
    assert (usual.distorted, usual.moved, usual.is_reduced) == (240, 120, False)
    costly = own(
        lambda shape, classes: torch.nn.Sequential(
            torch.nn.Conv2d(1, 64, 1),
            torch.nn.Conv2d(64, 64, 15, padding=7),
            linear((64, 64, 64), classes),
        ),
        (1, 64, 64),
    )
    assert multiply_adds(costly) == 64**3 * (1 + 64 * 15**2 + 3)
    fewer, asked = plan([tiny("cnn"), costly], None), plan([costly], 100)
    assert (fewer.distorted, fewer.moved, fewer.is_reduced) == (35, 3, True)
    assert fewer.amounts["rotation"] == [-30, 0, 30] and fewer.amounts["noise"] == [0, 0.1, 0.3]
    assert (asked.distorted, asked.moved, asked.amounts) == (100, 50, usual.amounts)


def test_several_labels_are_judged_as_evaluate_judges_them(tmp_path):
    model = varied(multi_label=True)
    labels = model(noise(30)).scores > 0.5
    labels[:6, 0] ^= True
    run = saved(tmp_path, model, multi_label=True)
    data = {"test": (noise(30), labels.numpy())}
    found = make_report(run, data, samples=2)
    assert found["mistakes"]["accuracy"]["run"] == evaluate(run, data)["accuracy"] == 0.8


def test_a_compared_run_is_matched_by_class_name(run, tmp_path):
    model = varied()
    for parameter in model.classes.parameters():
        parameter.data = parameter.data.roll(1, 0)
    twin = saved(tmp_path, model, names=["c", "a", "b"])
    found = make_report(run, DATA, compare=twin, samples=12)
    for figures in (found["mistakes"]["accuracy"], found["robustness"]["accuracy"]):
        assert figures["compared"] == figures["run"]


def test_a_compared_run_keeps_its_own_input_size_and_is_projected(run, tmp_path):
    capsules = saved(tmp_path, tiny("ar-capsnet", (3, 12, 20)), names=NAMES)
    networks = make_report(capsules, DATA, compare=run, samples=2)["equivariance"]["networks"]
    assert {key: each["size"] for key, each in networks.items()} == dict.fromkeys(
        ["run", "compared", "untrained"], 6
    )


def test_the_command_prints_json_and_writes_no_page(tmp_path, capsys):
    model = tiny("capsnet", (1, 16, 16))
    run = saved(tmp_path / "run", model)
    np.savez(tmp_path / "blank.npz", x=np.zeros((4, 16, 16), np.uint8), y=[0, 1, 2, 0])
    arguments = ["report", str(run), "--data", str(tmp_path / "blank.npz"), "--json"]
    assert main([*arguments, "--samples", "2", "--image", "3"]) == 0
    found = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert found["equivariance"]["networks"]["run"]["ratios"] == [None] * 6
    assert found["data"]["may_include_training_images"]
    assert found["perturbation"][0]["index"] == found["routing"]["examples"][0]["index"] == 3
    assert not list(tmp_path.rglob("*.html"))


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("out", "model.safetensors", r"exists and is not an \.html file"),
        ("out", "report.txt", r"must end in \.html"),
        ("out", ".", "is a folder"),
        ("out", "run.json/report.html", "not a folder that is writable"),
        ("samples", 0, "at least 1"),
        ("seed", -1, "from 0"),
        ("image", 30, "from 0 to 29"),
    ],
)
def test_a_mistake_is_named_and_the_run_is_untouched(run, option, value, message):
    before = {file: file.read_bytes() for file in run.iterdir()}
    with pytest.raises(TorchcapsError, match=message):
        make_report(run, DATA, **{option: run / value if option == "out" else value})
    assert {file: file.read_bytes() for file in run.iterdir()} == before


def test_runs_with_other_classes_cannot_be_compared(run, tmp_path):
    with pytest.raises(TorchcapsError, match="only one of them has the class 'c'"):
        make_report(run, DATA, compare=saved(tmp_path, tiny("cnn"), names=["a", "b", "d"]))


@pytest.mark.parametrize("multi_label", [False, True])
def test_sorted_and_unbalanced_data_is_sampled_fairly(multi_label):
    classes = np.repeat([0, 1, 2], [19_000, 998, 2])
    task = task_for(multi_label)
    labels = torch.eye(3, dtype=torch.bool)[classes] if multi_label else torch.tensor(classes)
    sample = choose(labels, task, Budget(distorted=24, moved=12, amounts={}), image=None, seed=0)
    assert len(set(sample.scored)) == 10_000
    assert (classes[sample.scored] > 0).mean() == pytest.approx(0.05, abs=0.01)
    assert np.bincount(sample.moved_classes).tolist() == [5, 5, 2]
    assert classes[sample.moved].tolist() == sample.moved_classes.tolist()
