import warnings

import numpy as np
import pytest
import torch
from support.runs import bars, before_step, train_tiny

from torchcaps import TorchcapsError, TorchcapsWarning, load
from torchcaps.checkpoint import read_run
from torchcaps.checkpoint.layout import read_tensors
from torchcaps.ops import margin_loss
from torchcaps.training import health, loop


@pytest.mark.parametrize(
    ("classes", "score", "loss", "message"),
    [
        (2, 0.1 + 0.8 * 2 / 3, 0.213, "ignores the input"),
        (10, 0.1 + 0.8 * 2 / 11, 0.524, "ignores the input"),
        (10, 1.0, 3.645, "near 1"),
        (10, 0.0, 0.81, "near 0"),
    ],
)
def test_the_well_known_stuck_losses_are_recognised(classes, score, loss, message):
    scores = torch.full((20, classes), score)
    assert margin_loss(scores, torch.arange(20) % classes).item() == pytest.approx(loss, abs=1e-3)
    assert message in health.collapse(scores)


def test_scores_that_follow_the_input_are_no_collapse():
    assert health.collapse(torch.eye(10) * 0.1) is None


def test_chance_depends_on_the_classes_present():
    labels = torch.arange(400) % 10
    assert health.is_chance(0.12, labels) and not health.is_chance(0.2, labels)
    assert not health.is_chance(0.5, torch.tensor([0] * 40 + [1]))  # One image tells nothing.


@pytest.mark.parametrize("validation", [0, 0.25])
def test_a_training_that_ignores_its_input_says_what_to_try(validation, tmp_path):
    same = np.full((48, 12, 12), 200, np.uint8), np.arange(48) % 2
    with pytest.warns(TorchcapsWarning, match="ignores the input.*--learning-rate"):
        train_tiny(tmp_path, "capsnet", same, settings={"validation": validation}, quiet=False)


def test_a_training_that_ends_at_chance_says_so(tmp_path):
    images, labels = bars(30, seed=1)
    data = {"train": bars(), "validation": (images, np.roll(labels, 1))}
    with pytest.warns(TorchcapsWarning, match="no better than chance"):
        train_tiny(tmp_path, "capsnet", data, epochs=5, learning_rate=0.02, quiet=False)


def test_a_collapse_does_not_replace_the_last_good_weights(tmp_path, monkeypatch):
    before_step(monkeypatch.setattr, 9, lambda learner: learner.model.classes.weight.data.mul_(1e4))
    keywords = {"epochs": 4, "learning_rate": 0.02, "settings": {"keep": "last", "average": 0}}
    with pytest.warns(TorchcapsWarning, match="collapsed in epoch 4: every class scores near 1"):
        run = train_tiny(tmp_path, "capsnet", options={"iterations": 1}, quiet=False, **keywords)
    assert run.training["kept_epoch"] == 3
    assert load(tmp_path).classes.weight.abs().max() < 100


def poison_weights(learner):
    learner.model.classes.bias.data.fill_(torch.nan)


def poison_gradient(learner):
    learner.model.classes.bias.register_hook(lambda gradient: gradient * torch.nan)


@pytest.mark.parametrize(("step", "poison"), [(7, poison_weights), (8, poison_gradient)])
@pytest.mark.parametrize("seconds", [0, 60])
def test_nan_stops_training_and_keeps_the_last_good_weights(
    step, poison, seconds, tmp_path, monkeypatch
):
    before_step(monkeypatch.setattr, step, poison)
    monkeypatch.setattr(health, "collapse", lambda *_: None)
    with pytest.raises(TorchcapsError, match=r"epoch 3.*NaN.*of epoch 2, is kept.*--learning-rate"):
        train_tiny(tmp_path, epochs=4, settings={"keep": "last"}, checkpoint_seconds=seconds)
    assert read_tensors(tmp_path / "model.safetensors")[1]["epoch"] == 2
    for path in tmp_path.glob("*.safetensors"):
        assert all(tensor.isfinite().all() for tensor in read_tensors(path)[0].values())
    assert len(read_run(tmp_path).metrics) == 2


def test_nan_in_the_first_epoch_leaves_no_model(tmp_path, monkeypatch):
    before_step(monkeypatch.setattr, 1, poison_weights)
    with pytest.raises(TorchcapsError, match="there is no checkpoint"):
        train_tiny(tmp_path)
    with pytest.raises(TorchcapsError, match="has not finished an epoch"):
        load(tmp_path)


def test_an_accelerators_loss_is_read_only_now_and_then(tmp_path, monkeypatch):
    each_step = train_tiny(tmp_path / "each", batch_size=4).metrics
    steps, read = [], loop.Loop._read

    def counted(self, *arguments):
        steps.append(self.state.step)
        return read(self, *arguments)

    monkeypatch.setattr(loop, "steps_between_reads", lambda _: 8)
    monkeypatch.setattr(loop.Loop, "_read", counted)
    seldom = train_tiny(tmp_path / "seldom", batch_size=4).metrics
    assert steps == [8, 11, 16, 22]
    assert seldom[1]["train_loss"] == pytest.approx(each_step[1]["train_loss"])


def test_scores_that_hardly_differ_but_are_right_are_no_collapse():
    classes = torch.arange(40) % 2
    scores = 0.5 + 0.002 * torch.eye(2)[classes]
    assert health.collapse(scores, classes) is None
    assert "ignores the input" in health.collapse(scores, classes.sort().values)


@pytest.mark.parametrize("one_class_validates", [False, True])
def test_cases_of_one_class_may_get_the_same_scores(one_class_validates, tmp_path):
    labels = np.arange(64) % 2  # Every second image is the same.
    images = np.where(labels, 200, 20).astype(np.uint8)[:, None, None].repeat(12, 1).repeat(12, 2)
    images[:, 0, 0] = np.arange(64)
    data, settings = {"train": (images, labels)}, {"validation": 0}
    if one_class_validates:
        data["validation"], settings = (images[:20:2] + 1, labels[:20:2]), {}
    run = train_tiny(tmp_path, data=data, epochs=5, learning_rate=0.02, settings=settings)
    assert not run.metrics[-1]["collapsed"]


def test_a_slow_start_is_no_cause_for_a_warning(tmp_path, monkeypatch):
    verdicts = iter(["the output ignores the input"] * 3 + [None])
    monkeypatch.setattr(health, "collapse", lambda *_: next(verdicts))
    with warnings.catch_warnings(action="error", category=TorchcapsWarning):
        run = train_tiny(tmp_path, epochs=4, batch_size=2, quiet=False)
    assert run.metrics[2]["collapsed"] and run.metrics[2]["step"] > 50
