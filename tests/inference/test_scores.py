import csv
import io

import numpy as np
import pytest
import torch
from PIL import Image
from support.runs import TINY, bars, train_tiny

from torchcaps import TorchcapsError, TorchcapsWarning, create_model, load, progress
from torchcaps.tasks import Classification, task_of
from torchcaps.training import evaluate, predict, write_csv


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return train_tiny(folder, "capsnet", epochs=5, batch_size=8, learning_rate=0.02).path


def test_figures_for_one_label():
    scores = torch.eye(4)[[0, 0, 1, 1, 0, 3]]
    result = Classification().metrics(scores, torch.tensor([0, 0, 0, 1, 2, 2]), "abcd")
    assert (result["accuracy"], result["count"]) == (0.5, 6)
    assert result["balanced_accuracy"] == pytest.approx((2 / 3 + 1 + 0) / 3)
    assert result["confusion_matrix"] == [[2, 1, 0, 0], [0, 1, 0, 0], [1, 0, 0, 1], [0, 0, 0, 0]]
    assert result["classes"]["b"] == {"precision": 0.5, "recall": 1, "f1": 2 / 3, "count": 1}
    assert result["classes"]["c"] == {"precision": None, "recall": 0, "f1": 0, "count": 2}
    assert result["classes"]["d"] == {"precision": 0, "recall": None, "f1": 0, "count": 0}


def test_figures_for_several_labels():
    scores = torch.tensor([[0.9, 0.2, 0], [0.8, 0.2, 0], [0.6, 0.2, 0], [0.1, 0.2, 0]])
    labels = torch.tensor([[1, 0, 0], [0, 0, 0], [1, 1, 0], [0, 0, 0]], dtype=torch.bool)
    result = task_of(labels).metrics(scores, labels, "abc")
    precisions = [each["average_precision"] for each in result["classes"].values()]
    assert precisions == [pytest.approx((1 + 2 / 3) / 2), 0.25, None]
    assert result["mean_average_precision"] == pytest.approx((5 / 6 + 0.25) / 2)
    assert (result["accuracy"], result["macro_f1"], result["micro_f1"]) == (0.5, 0.4, 2 / 3)


def test_the_highest_scores_answer_for_as_many_labels_as_an_image_has():
    scores = torch.tensor([[0.3, 0.2, 0.1]] * 4)
    labels = torch.tensor([[1, 1, 0], [1, 0, 1], [0, 1, 0], [0, 0, 0]], dtype=torch.bool)
    result = task_of(labels).metrics(scores, labels, "abc")
    assert (result["top_k_accuracy"], result["top_k_recall"]) == (1 / 3, 3 / 5)


def test_evaluation_counts_every_image_once_at_any_batch_size(run):
    data = {"test": bars(101, seed=1)}
    whole = evaluate(run, data, batch_size=101)
    assert whole["count"] == np.sum(whole["confusion_matrix"]) == 101
    assert evaluate(run, data, batch_size=100) == evaluate(run, data, batch_size=1) == whole


def test_labels_are_matched_by_name(run):
    images, labels = bars(seed=1)
    result = evaluate(run, {"test": (images[labels == "top"], labels[labels == "top"])})
    assert result["confusion_matrix"] == [[0, 0, 0], [0, 0, 0], [0, 0, 16]]
    with pytest.raises(TorchcapsError, match="sideways"):
        evaluate(run, bars(classes=("top", "sideways")))


def test_without_a_test_split_training_images_are_scored_only_if_asked(run, caplog):
    result = evaluate(run, {"train": bars(), "test": bars(9, seed=1)})
    assert (result["count"], result["split"], caplog.text) == (9, "test", "")
    assert evaluate(run, bars())["split"] == "validation" and "picked the weights" in caplog.text
    result = evaluate(run, bars(), split="all")
    assert (result["count"], result["may_include_training_images"]) == (48, True)
    assert "includes training images" in caplog.text


def test_a_model_in_training_keeps_its_mode_and_statistics():
    model = create_model("cnn", (1, 12, 12), 2, **TINY["cnn"])
    model.stages[0].eval()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert evaluate(model, {"test": bars(classes=(0, 1))})["count"] == 48
    assert model.training and not model.stages[0].training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(TorchcapsError, match="no capsules"):
        predict(model, bars()[0][0], capsules=True)
    model.classes.bias.data.fill_(torch.nan)
    with pytest.raises(TorchcapsError, match="NaN"):
        predict(model, bars()[0][0])


def test_files_pictures_and_arrays_get_the_models_own_scores(run, tmp_path):
    images, labels = bars(3, seed=1)
    for index, image in enumerate(images):
        Image.fromarray(image).convert("RGB").save(tmp_path / f"{index}.png")
    out = load(run)(torch.tensor(images)[:, None] / 255)
    for given in (tmp_path, [Image.fromarray(image) for image in images], images[:, None]):
        results = predict(run, given, capsules=True, batch_size=2)
        assert [result["label"] for result in results] == list(labels)
        for key, expected in (("scores", out.scores), ("capsules", out.capsules)):
            found = torch.tensor([list(result[key].values()) for result in results])
            torch.testing.assert_close(found, expected)
    assert predict(run, tmp_path / "1.png")[0]["path"] == str(tmp_path / "1.png")


def test_dark_on_light_is_noticed_and_can_be_inverted(run, tmp_path, recwarn):
    image = bars(1)[0][0]
    Image.fromarray(255 - image).save(tmp_path / "ink.png")
    assert predict(run, tmp_path, invert=True)[0]["scores"] == predict(run, image)[0]["scores"]
    assert not recwarn
    with pytest.warns(TorchcapsWarning, match=r"dark on light in .*ink\.png.*try with --invert"):
        predict(run, tmp_path)
    with pytest.warns(TorchcapsWarning, match="try without --invert"):
        predict(run, image, invert=True)


def prediction(name):
    return {"path": name, "label": name, "score": 0.5, "labels": [name], "scores": {name: 0.5}}


@pytest.mark.parametrize(
    ("name", "marked"),
    [
        *((name, True) for name in ("=1+1", "+a", "-a", "@a", "\tx", " =a", "＝a", "'a")),
        *((name, True) for name in ("007", "3-4", "1e5", "1.50", "12345678901234567")),
        *((name, True) for name in ("1-Mar", "SEPT2", "March 1", "oct-4", "2 Dec 2020", "3 pm")),
        *((name, False) for name in ("May", "marker1", "SEPTIN2")),
        *((name, False) for name in ("7", "0", "7.png", 'a,"b"\nc', "a;=b", "猫")),
    ],
)
def test_names_stay_text_in_a_spreadsheet(name, marked):
    table = io.StringIO()
    write_csv([prediction(name) | {"capsules": {name: [-1.0]}}], table)
    heading, row = csv.reader(io.StringIO(table.getvalue()))
    assert heading == ["path", "label", "score", "labels", f"score:{name}", f"capsule:{name}:0"]
    cell = "'" * marked + name
    assert row == [cell, cell, "0.5", cell, "0.5", "-1.0"]


def test_a_csv_replaces_only_earlier_predictions(tmp_path):
    path = tmp_path / "out.csv"
    for name in ("猫", "cat"):
        write_csv([prediction(name)], path)
        assert name in path.read_text(encoding="utf-8")
        assert path.read_bytes().startswith(b"\xef\xbb\xbf") != name.isascii()
    path.write_text("path,label\n")
    with pytest.raises(TorchcapsError, match="not a file of predictions"):
        write_csv([prediction("cat")], path)
    assert path.read_text() == "path,label\n"


@pytest.mark.parametrize("terminal", ["1", "0"])
def test_progress_shows_the_rate_and_the_time_left(terminal, monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.ProgressBar("Epoch 2/3", 10_000, done=1000) as bar:
        now[0] = 40.0
        bar.advance(2000)
    output = capsys.readouterr()
    assert "50 images/s, 0:02:20 left" in output.err and output.out == ""
    assert ("━" in output.err) == (terminal == "1")


def test_no_pace_is_made_up_and_the_time_left_is_never_negative():
    bar = progress.ProgressBar("Training", 100, done=90)
    assert bar.pace() == ""  # As in a run that resumes after its last step.
    bar.advance(900)
    assert bar.pace().endswith(" 0:00:00 left")
