import json
import os

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from support.runs import MODELS, TINY

from torchcaps import TorchcapsError, create_model, load, save
from torchcaps.checkpoint import read_run
from torchcaps.checkpoint.folder import locked
from torchcaps.data import Preprocessing

SHAPE = (3, 12, 16)


def tiny(name="cnn", classes=3, **options):
    return create_model(name, SHAPE, classes, **TINY[name] | options)


@pytest.fixture
def run(tmp_path):
    save(tiny(), tmp_path / "run")
    return tmp_path / "run"


def edit_record(run, change):
    record = json.loads((run / "run.json").read_text())
    change(record)
    (run / "run.json").write_text(json.dumps(record))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_comes_back_with_its_scores_names_and_preprocessing(name, tmp_path):
    model, images = tiny(name), torch.rand(4, *SHAPE)
    model(images)  # Moves the statistics of batch norm.
    model.class_names = ["猫", "[b]", "007"]
    model.preprocess = Preprocessing(SHAPE, fit="pad", background="light")
    save(model, tmp_path)
    loaded = load(tmp_path)
    assert not loaded.training
    assert torch.equal(loaded(images).scores, model.eval()(images).scores)
    assert (loaded.class_names, loaded.config) == (model.class_names, model.config)
    assert loaded.preprocess == model.preprocess
    assert loaded.preprocess(Image.new("L", (50, 9))).shape == SHAPE
    assert (read_run(tmp_path).training, read_run(tmp_path).metrics) == ({}, ())


def test_saving_and_loading_leave_the_random_state_alone(tmp_path):
    model = tiny()
    before = torch.get_rng_state()
    save(model, tmp_path)
    load(tmp_path)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_wrapped_model_is_saved_without_its_wrapper(tmp_path):
    model = tiny()
    save(torch.nn.DataParallel(model), tmp_path)
    torch.testing.assert_close(load(tmp_path).state_dict(), model.cpu().state_dict())
    with pytest.raises(TypeError, match="from create_model"):
        save(torch.nn.Linear(1, 1), tmp_path)


def test_half_precision_weights_load_as_float32(tmp_path):
    model = tiny().half()
    save(model, tmp_path)
    torch.testing.assert_close(load(tmp_path).state_dict(), model.float().state_dict())


def test_the_weights_are_as_readable_as_any_other_new_file(run):
    assert (run / "model.safetensors").stat().st_mode == (run / "run.json").stat().st_mode


def test_a_run_is_replaced_only_on_request_and_other_files_stay(run):
    (run / "notes.txt").write_text("mine")
    with pytest.raises(TorchcapsError, match="overwrite=True"):
        save(tiny(classes=5), run)
    assert len(load(run).class_names) == 3
    save(tiny(classes=5), run, overwrite=True)
    assert len(load(run).class_names) == 5
    assert (run / "notes.txt").read_text() == "mine"


def test_a_failed_save_leaves_the_earlier_run(run, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = load(run).state_dict()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(TorchcapsError, match="No space left"):
        save(tiny(classes=5), run, overwrite=True)
    torch.testing.assert_close(load(run).state_dict(), before)
    assert not list(run.glob(".*partial"))


def test_there_is_one_writer(run):
    with locked(run), pytest.raises(TorchcapsError, match="in use"):
        save(tiny(), run, overwrite=True)


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("class_names", ["a", "b"], "2 class names for a model of 3"),
        ("class_names", ["a", "a", "b"], "differ"),
        ("preprocess", print, "Preprocessing"),
        ("preprocess", Preprocessing((1, 5, 5)), "the model takes"),
        ("classes", torch.nn.Linear(16, 7), "would not load"),
    ],
)
def test_what_could_not_be_loaded_is_not_saved(attribute, value, message, tmp_path):
    model = tiny()
    setattr(model, attribute, value)
    with pytest.raises(TorchcapsError, match=message):
        save(model, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["run.json", "model.safetensors"])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99])
def test_a_truncated_file_is_named(run, name, share):
    content = (run / name).read_bytes()
    (run / name).write_bytes(content[: int(share * len(content))])
    with pytest.raises(TorchcapsError, match=f"{name} is damaged or cut short"):
        load(run)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: r.update(format_version=3), "format version 3, newer .* upgrade"),
        (lambda r: r.pop("format_version"), "no format version"),
        (lambda r: r.update(task="detect"), "task: expected one of classify"),
        (lambda r: r.pop("class_names"), "'class_names' is missing"),
        (lambda r: r["class_names"].pop(), "2 class names"),
        (lambda r: r["model"].update(name="future"), "needs a newer torchcaps"),
        (lambda r: r["model"]["options"].update(wings=2), "needs a newer torchcaps"),
        (lambda r: r["model"]["options"].update(hidden=5), r"hidden.weight has the shape \[16"),
    ],
)
def test_a_record_that_does_not_fit_is_an_error(run, change, message):
    edit_record(run, change)
    with pytest.raises(TorchcapsError, match=message):
        load(run)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop("classes.bias"), "classes.bias is missing"),
        (lambda weights: weights.update(extra=torch.ones(1)), "extra is not expected"),
    ],
)
def test_weights_are_never_loaded_in_part(run, change, message):
    weights = {name: t.clone() for name, t in load_file(run / "model.safetensors").items()}
    change(weights)
    save_file(weights, run / "model.safetensors")
    with pytest.raises(TorchcapsError, match=message):
        load(run)


def test_what_is_not_a_run_is_named(run, tmp_path):
    for path, message in [
        (tmp_path / "absent", "does not exist"),
        (tmp_path, "has no run.json"),
        (run / "model.safetensors", "it is a file"),
    ]:
        with pytest.raises(TorchcapsError, match=message):
            load(path)
    (run / "model.safetensors").unlink()
    with pytest.raises(TorchcapsError, match=r"has no model\.safetensors"):
        load(run)


@pytest.mark.parametrize("device", ["cuda:99", "toaster"])
def test_a_missing_device_is_named(run, device):
    with pytest.raises(TorchcapsError, match=f"'{device}' is not available"):
        load(run, device=device)
