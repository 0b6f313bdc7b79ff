import json

import pytest
from PIL import Image
from support.runs import save_bars

from torchcaps import TorchcapsError, create_model, load, save
from torchcaps.checkpoint import read_run
from torchcaps.cli import main
from torchcaps.data import load_data
from torchcaps.training import evaluate, train

NAME = "ar-capsnet-small.mnist"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_weights_are_small_and_read_digits_without_a_download():
    assert sum(file.stat().st_size for file in read_run(NAME).path.iterdir()) <= 3_000_000
    result = evaluate(NAME)
    assert (result["count"], result["split"]) == (1000, "test") and result["accuracy"] >= 0.99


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
