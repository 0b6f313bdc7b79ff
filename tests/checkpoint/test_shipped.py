import json

import numpy as np
import pytest
from PIL import Image
from support.runs import save_bars

from torchcaps import TorchcapsError, create_model, load, save
from torchcaps.analysis import perturb
from torchcaps.checkpoint import read_run
from torchcaps.cli import main
from torchcaps.data import load_data
from torchcaps.training import evaluate, train

NAME, EFFICIENT = "ar-capsnet-small.mnist", "efficient-capsnet.mnist"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("name", "size"), [(NAME, 3_000_000), (EFFICIENT, 4_000_000)])
def test_the_weights_are_small_and_read_digits_without_a_download(name, size):
    assert sum(file.stat().st_size for file in read_run(name).path.iterdir()) <= size
    result = evaluate(name)
    assert (result["count"], result["split"]) == (1000, "test") and result["accuracy"] >= 0.99


@pytest.mark.parametrize("digit", [0, 1, 8])
def test_perturbations_change_a_digits_slant_and_thickness(digit):
    test = load_data("mnist-sample").test
    image = test.images([test.labels.tolist().index(digit)])[0]
    ends = perturb(load(EFFICIENT), image).pictures[:, [0, -1], 0]
    ink = ends.sum((2, 3), keepdims=True)
    y, x = (axis - (axis * ends).sum((2, 3), keepdims=True) / ink for axis in np.mgrid[:28, :28])
    degrees = np.degrees(np.arctan((x * y * ends).sum((2, 3)) / (y * y * ends).sum((2, 3))))
    assert np.ptp(degrees, axis=1).max() > 10
    assert (ink.max(1) / ink.min(1)).max() > 1.3


def test_predict_and_report_take_the_name_and_leave_the_package_alone(tmp_path, capsys):
    test, before = load_data("mnist-sample").test, set(read_run(NAME).path.iterdir())
    Image.fromarray((255 * test.images([0])[0, 0]).byte().numpy()).resize((90, 90)).save("a.png")
    assert main(["predict", NAME, "a.png", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["label"] == str(int(test.labels[0]))
    assert main(["report", NAME, "--samples", "4"]) == 0
    page = (tmp_path / f"{NAME}.html").read_text(encoding="utf-8")
    assert "small AR CapsNet" in page and "before its tanh" in page
    assert set(read_run(NAME).path.iterdir()) == before and not (tmp_path / NAME).exists()


def test_training_can_start_from_them(tmp_path):
    data, flags = save_bars(tmp_path / "bars.npz"), {"epochs": 4, "progress": False}
    run = train(data=data, out="bars", init=NAME, **flags)
    assert run.model == "ar-capsnet-small" and run.metrics[-1]["train_accuracy"] == 1
    with pytest.raises(TorchcapsError, match=f"--init {NAME}"):
        train(NAME, data, out="other")


def test_a_folder_of_that_name_wins_and_a_near_miss_gets_a_hint():
    with pytest.raises(TorchcapsError, match=f"did you mean the shipped run {NAME}"):
        load("ar-capsnet-small")
    save(create_model("cnn", stem_channels=2), NAME)
    assert load(NAME).name == "cnn"
    with pytest.raises(TorchcapsError, match="not on record"):
        evaluate(NAME)
