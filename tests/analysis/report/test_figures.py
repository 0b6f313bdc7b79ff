import json

import numpy as np
import pytest
import torch
from support.analysis import labelled_noise, noise, saved, tiny

from torchcaps import TorchcapsError
from torchcaps.analysis import make_report
from torchcaps.analysis.report.sampling import choose
from torchcaps.cli import main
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
        ("out", "model.safetensors", r"must end in \.html"),
        ("out", ".", "is a folder"),
        ("out", "run.json/report.html", "not a writable folder"),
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
    labels = torch.nn.functional.one_hot(torch.tensor(classes)).bool() if multi_label else classes
    sample = choose(np.asarray(labels), samples=24, image=None, seed=0)
    assert len(set(sample.scored)) == 10_000
    assert (classes[sample.scored] > 0).mean() == pytest.approx(0.05, abs=0.01)
    assert np.bincount(sample.moved_classes).tolist() == [5, 5, 2]
    assert classes[sample.moved].tolist() == sample.moved_classes.tolist()
