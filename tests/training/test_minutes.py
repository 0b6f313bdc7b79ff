"""Trainings of a given length in time, on a clock that advances by one second in each step."""

from types import SimpleNamespace

import pytest
from support.runs import assert_same_weights, bars, before_step, interrupt, train_tiny

from torchcaps import TorchcapsError
from torchcaps.training import batches, loop
from torchcaps.training.learner import Learner
from torchcaps.training.recipe_files import read_recipe

EIGHT_SECONDS = {"epochs": None, "minutes": 8 / 60}  # After the first step, which is not counted.


@pytest.fixture
def rates(monkeypatch):
    seen, real = [], Learner.step

    def step(learner, batch, step, rate, done):
        seen.append(rate)
        return real(learner, batch, step, rate, done)

    monkeypatch.setattr(Learner, "step", step)
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: float(len(seen))))
    return seen


def test_the_schedule_and_the_fade_follow_the_clock(rates, tmp_path, monkeypatch):
    shifts = []
    monkeypatch.setattr(batches, "augment", lambda x, shift, **_: shifts.append(shift) or x)
    settings = {"warmup": 0.25, "augmentation": {"shift": 4, "fade": 0.5}, "batch_norm": "running"}
    run = train_tiny(tmp_path, learning_rate=0.006, settings=settings, **EIGHT_SECONDS)
    assert rates == pytest.approx([0, 0, 0.003, 0.006, 0.005, 0.004, 0.003, 0.002, 0.001])
    assert shifts == [4, 4, 4, 4, 4, 4, 3, 2, 1]
    assert [(line["step"], line["seconds"]) for line in run.metrics] == [(3, 2), (6, 3), (9, 3)]
    assert run.training["finished"]


def test_the_last_epoch_is_cut_short(rates, tmp_path):
    run = train_tiny(tmp_path, epochs=None, minutes=4 / 60)
    assert run.metrics[-1]["step"] == 5 and run.metrics[-1]["train_count"] < 43


def test_time_that_runs_out_with_an_epoch_adds_no_empty_one(rates, tmp_path):
    run = train_tiny(tmp_path, epochs=None, minutes=5 / 60)
    assert [line["step"] for line in run.metrics] == [3, 6]


def test_only_the_time_spent_training_counts_across_stops(rates, tmp_path):
    train_tiny(tmp_path / "whole", **EIGHT_SECONDS)
    expected = rates.copy()
    for step in (1, 2, 7):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            before_step(patch.setattr, step, interrupt)
            train_tiny(tmp_path / "run", resume=True, **EIGHT_SECONDS)
        rates += [None] * 100
    assert train_tiny(tmp_path / "run", resume=True, **EIGHT_SECONDS).training["finished"]
    assert [rate for rate in rates if rate is not None] == 2 * expected
    assert_same_weights(tmp_path / "run", tmp_path / "whole")


def test_the_later_length_replaces_the_earlier(tmp_path):
    def length(recipe, model, **overrides):
        found = read_recipe(recipe, model, overrides).resolve().fitted(1000)
        return found.epochs, found.minutes

    mine = tmp_path / "mine.toml"
    mine.write_text("base = 'digits'\nminutes = 2\nmodels.cnn.epochs = 5")
    assert length("digits", "capsnet", minutes=3) == (None, 3)
    assert length(mine, "capsnet") == (None, 2)
    assert length(mine, "capsnet", epochs=4) == (4, None)
    assert length(mine, "cnn") == (5, None)
    with pytest.raises(TorchcapsError, match="epochs and minutes both"):
        length(mine, "cnn", epochs=4, minutes=1)


@pytest.mark.parametrize("seconds", [20, 120])
def test_an_accelerators_rare_reads_do_not_hold_the_schedule_back(
    seconds, rates, tmp_path, monkeypatch
):
    keywords = {"epochs": None, "minutes": seconds / 60, "batch_size": 2, "data": bars(120)}
    train_tiny(tmp_path / "cpu", **keywords)
    expected = rates.copy()
    rates.clear()
    monkeypatch.setattr(loop, "steps_between_reads", lambda _: 50)
    train_tiny(tmp_path / "accelerator", **keywords)
    assert rates == expected


def test_a_long_timed_run_seldom_makes_an_accelerator_wait(rates, tmp_path, monkeypatch):
    reads, read = [], loop.Loop._read
    monkeypatch.setattr(loop, "steps_between_reads", lambda _: 50)
    monkeypatch.setattr(loop.Loop, "_read", lambda *given: reads.append(len(rates)) or read(*given))
    keywords = {"epochs": None, "minutes": 600, "batch_size": 2, "data": bars(240)}
    train_tiny(tmp_path, callbacks=[lambda _: True], **keywords)
    assert reads[:3] == [1, 2, 3] and len([step for step in reads if step > 54]) < 10
