"""What the user gave is what runs, nothing good is destroyed, and `train` says what it read."""

import logging
import os

import pytest
import torch
from support.runs import TINY, assert_same_weights, bars, before_step, interrupt, train_tiny

from torchcaps import TorchcapsError, create_model, load, save
from torchcaps.analysis import make_report
from torchcaps.checkpoint import read_run
from torchcaps.training import evaluate, train
from torchcaps.training.recipe_files import read_recipe


def test_a_given_rate_is_never_rescaled(tmp_path):
    (tmp_path / "mine.toml").write_text("learning_rate = 5e-4")
    given = (
        read_recipe("default", "capsnet", {"learning_rate": 5e-4, "epochs": 1})
        .resolve()
        .fitted(100)
    )
    in_file = read_recipe(tmp_path / "mine.toml", "capsnet", {"epochs": 1}).resolve().fitted(100)
    assert (given.batch_size, given.learning_rate) == (16, 5e-4)
    assert in_file == given
    assert (
        read_recipe("paper", "capsnet", {"learning_rate": 1e-8}).resolve().min_learning_rate == 1e-8
    )


def test_fine_tuning_keeps_the_runs_options_unless_the_user_gives_others(tmp_path):
    first = train_tiny(tmp_path / "first", "ar-capsnet", options={"dropout": 0.3}, epochs=1)
    (tmp_path / "mine.toml").write_text("options.dropout = 0.2")
    for recipe, expected in [("default", 0.3), (tmp_path / "mine.toml", 0.2)]:
        run = train_tiny(
            tmp_path / str(expected), "ar-capsnet", init=first, recipe=recipe, epochs=1
        )
        assert run.options["dropout"] == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss.m_plus": 0.8}, "loss.m_plus cannot apply: this cnn does not train by the margin"),
        ({"loss.reconstruction_weight": 1}, "has no decoder"),
        ({"decay_rate": 0.5}, "the schedule is one-cycle"),
        ({"patience": 2, "validation": 0}, "no validation split"),
        ({"augmentation.shift": 10**9}, "augmentation.shift"),
    ],
)
def test_a_setting_that_cannot_apply_is_an_error(settings, message, tmp_path):
    with pytest.raises(TorchcapsError, match=message):
        train_tiny(tmp_path, settings=settings)
    assert not (tmp_path / "run.json").exists()


def test_the_classes_are_named_with_their_counts(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "torchcaps"):
        train_tiny(tmp_path, data=bars(50), epochs=1)
    assert "Classes: bottom (16), middle (17), top (17)." in caplog.text


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: setattr(m.classes, "iterations", 1), "classes.routing.iterations is 1, not 3"),
        (lambda m: setattr(m.classes, "leaky", True), "classes.routing.leaky is True"),
        (lambda m: setattr(m.stem, "relu", False), "stem.relu is False"),
        (lambda m: m.stem.register_forward_hook(lambda *given: 2 * given[2]), "a hook"),
    ],
)
def test_an_edit_that_would_be_lost_is_not_saved(edit, message, tmp_path):
    model = create_model("capsnet", **TINY["capsnet"])
    edit(model)
    with pytest.raises(TorchcapsError, match=f"{message}.*register_model"):
        save(model, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_edit_that_changes_no_output_is_saved(tmp_path):
    model = create_model("cnn", backend="reference", **TINY["cnn"])
    model.dropout.p = 0.9
    model.hidden.register_forward_hook(lambda *_: None)
    save(model, tmp_path)
    assert torch.equal(load(tmp_path).hidden.weight, model.hidden.weight) and model.training


def test_a_run_stands_for_its_folder(tmp_path):
    run = train_tiny(tmp_path)
    assert read_run(run) == run and load(run).name == "cnn"
    assert evaluate(run, bars(seed=1)) == evaluate(tmp_path, bars(seed=1))


def out_of_memory(_learner):
    raise MemoryError


def test_the_old_run_outlives_an_overwrite_until_the_new_one_has_weights(tmp_path):
    run = train_tiny(tmp_path / "run", seed=1).path
    make_report(run, {"test": bars(6)}, out=run / "report.html", samples=2, progress=False)

    def content():
        return {path.name: path.read_bytes() for path in run.iterdir() if path.is_file()}

    old = content()
    for action, error, left in [(out_of_memory, MemoryError, 0), (interrupt, KeyboardInterrupt, 1)]:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(error):
            before_step(patch.setattr, 1, action)
            train_tiny(run, overwrite=True)
        assert content() == old and len(list(run.iterdir())) == len(old) + left
    with pytest.MonkeyPatch.context() as patch:
        before_step(patch.setattr, 0, lambda _: pytest.fail("it started afresh"))
        train_tiny(run, overwrite=True, resume=True)
    whole = train_tiny(tmp_path / "whole").path
    assert_same_weights(run, whole)
    assert sorted(os.listdir(run)) == sorted(os.listdir(whole))  # noqa: PTH208


def test_a_default_device_does_not_disturb_training(tmp_path):
    whole = train_tiny(tmp_path / "whole", recipe="digits")
    with torch.device("meta"):
        run = train(
            "cnn",
            bars(),
            out=tmp_path / "run",
            recipe="digits",
            epochs=2,
            batch_size=16,
            options=TINY["cnn"],
            device="cpu",
            precision="float32",
            progress=False,
        )
    assert_same_weights(run, whole)
