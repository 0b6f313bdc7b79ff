"""A run's inputs keep their meaning, and its cases stay known, when it goes on with more data."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.patients import write_patients
from support.runs import bars, before_step, interrupt, save_bars, train_tiny

from torchcaps import TorchcapsError, TorchcapsWarning
from torchcaps.checkpoint.digests import read_digests
from torchcaps.data import load_data
from torchcaps.data.fitting import Survey
from torchcaps.inference import evaluate
from torchcaps.training import train
from torchcaps.training.learner import Learner

USES = Path(__file__).parents[1] / "fixtures/format_1_uses"
VALIDATED = {"validation": 0.25}

pytestmark = pytest.mark.filterwarnings("ignore:training ended no better")


def tune(init, data, out, **keywords):
    return train(data=data, init=init, out=out, epochs=1, progress=False, device="cpu", **keywords)


@pytest.fixture(scope="module")
def grey(tmp_path_factory):
    images, labels = bars(80)
    data = images[:40], labels[:40]
    return train_tiny(tmp_path_factory.mktemp("run"), data=data, epochs=1, settings=VALIDATED)


def test_no_run_of_a_chain_is_validated_on_what_an_earlier_one_trained_on(grey, tmp_path):
    images, labels = bars(80)
    second = tune(grey, (images[40:60], labels[40:60]), tmp_path / "2", settings=VALIDATED)
    third = tune(second, (images, labels), tmp_path / "3", settings=VALIDATED, seed=1)
    assert third.training["data"]["validation"] == 10 + 5 + 5
    digests = read_digests(third.path)
    assert not np.isin(digests["validation"], digests["train"]).any()
    assert evaluate(third, (images, labels))["count"] == 20


def test_given_splits_lose_what_was_trained_on(grey, tmp_path):
    images, labels = bars(80)
    parts = {"train": slice(60, 80), "val": slice(0, 45), "test": slice(45, 60)}
    data = {name: (images[rows], labels[rows]) for name, rows in parts.items()}
    assert tune(grey, data, tmp_path).training["data"]["validation"] == 10 + 5


def test_another_scale_does_not_hide_what_was_trained_on(tmp_path):
    images, labels = bars(60)
    deep = images.astype(np.uint16) * 9
    first = train_tiny(
        tmp_path / "first", data=(deep[:40], labels[:40]), settings={"validation": 0}
    )
    keywords = {"pixel_range": (0, 4000), "settings": VALIDATED}
    assert (
        tune(first, (deep, labels), tmp_path / "next", **keywords).training["data"]["train"] >= 54
    )


def test_the_same_set_in_other_values_is_not_validated_on(tmp_path):
    images, labels = bars()
    first = train_tiny(tmp_path / "first", data=(path := save_bars(tmp_path / "bars.npz")))
    np.savez(path, images=images + 1, labels=labels)
    with pytest.warns(TorchcapsWarning, match="no images can be spared"):
        assert tune(first, path, tmp_path / "next").training["data"]["validation"] == 0


def test_signals_keep_their_scale(tmp_path):
    signals, labels = np.random.default_rng(0).normal(size=(12, 1, 24)), np.arange(12) % 2
    first = train_tiny(tmp_path / "1", "capsule-head", data=(signals, labels), epochs=1, dims=1)
    for name, data in ("2", (signals / 9, labels)), ("3", load_data((signals / 9, labels), dims=1)):
        assert tune(first, data, tmp_path / name).preprocessing == first.preprocessing


def test_deep_pictures_get_a_scale_once_and_keep_it(grey, tmp_path):
    images, labels = bars(12, seed=1)
    deep = tune(grey, (images.astype(np.uint16) * 16, labels), tmp_path / "deep")
    dark = images.astype(np.uint16) * 3, labels
    assert tune(deep, dark, tmp_path / "dark").preprocessing.pixel_range == (0, 4095)
    asked = tune(deep, dark, tmp_path / "asked", pixel_range=(0, 800))
    assert asked.preprocessing.pixel_range == (0, 800)
    with pytest.raises(TorchcapsError, match="loaded at another scale"):
        tune(deep, load_data(dark), tmp_path / "loaded")


def test_deep_dicom_files_are_not_read_as_if_they_were_bytes(grey, tmp_path):
    images, labels = bars(6, seed=1)
    scans = write_patients(tmp_path / "scans", images.astype(np.uint16) * 16, labels, "abcdef", 12)
    settings = tune(grey, scans, tmp_path / "run").preprocessing
    assert settings(scans / "top/0.dcm").max() == pytest.approx(230 * 16 / 4095)


def test_colour_is_not_dropped(grey, tmp_path):
    images, labels = bars(12, seed=1)
    images = np.stack([images] * 3, axis=-1)
    assert tune(grey, (images, labels), tmp_path / "grey").preprocessing.shape[0] == 1
    images[-1, ..., 0] = 0
    with pytest.raises(TorchcapsError, match="would lose the colour"):
        tune(grey, (images, labels), tmp_path / "colour")


def test_a_backbones_run_resumes_before_its_first_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHCAPS_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Learner, "step", lambda *_: 1 / 0)
        tune(USES / "backbone", USES / "bars.npz", "run")
    assert tune(USES / "backbone", USES / "bars.npz", "run", resume=True).training["finished"]


def test_resuming_fits_nothing_anew(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_step(patch.setattr, 1, interrupt)
        train_tiny(tmp_path, data=bars(), epochs=2)
    monkeypatch.delattr(Survey, "fit")
    assert train_tiny(tmp_path, data=bars(), epochs=2, resume=True).training["finished"]


def test_a_run_of_format_1_goes_on_with_the_copies_that_it_did_not_know(tmp_path, monkeypatch):
    images, labels = bars(20)
    np.savez(data := tmp_path / "copies.npz", x=np.tile(images, (2, 1, 1)), y=np.tile(labels, 2))
    keywords = {"data": data, "epochs": 2, "settings": VALIDATED}
    whole = train_tiny(tmp_path / "whole", groups=False, **keywords)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_step(patch.setattr, 1, interrupt)
        train_tiny(tmp_path / "run", groups=False, **keywords)
    record = json.loads((path := tmp_path / "run/run.json").read_text())
    record["format_version"], record["training"]["data"]["options"] = 1, {}
    path.write_text(json.dumps(record))
    resumed = train_tiny(tmp_path / "run", resume=True, **keywords)
    assert resumed.metrics[-1]["validation_loss"] == whole.metrics[-1]["validation_loss"]
    result = evaluate(resumed)
    assert result["data_changed"] is False and 0 < result["count"] < 10


def test_a_class_of_one_sample_is_named(tmp_path):
    images, labels = bars(9)
    with pytest.warns(TorchcapsWarning, match="one sample.*'odd'"):
        train_tiny(tmp_path, data=(images, [*labels[:8], "odd"]), epochs=1, quiet=False)
