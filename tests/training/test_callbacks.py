import numpy as np
import pytest
from support.runs import (
    assert_same_weights,
    bars,
    before_step,
    interrupt,
    save_bars,
    tiny_command,
    train_tiny,
)

from torchcaps import cli
from torchcaps.training.validation import epochs_without_progress


def interrupted(step, *arguments, **keywords):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_step(patch.setattr, step, interrupt)
        train_tiny(*arguments, **keywords)


def test_a_callback_sees_each_epoch_once_across_a_resume_and_changes_nothing(tmp_path):
    seen = []
    interrupted(4, tmp_path / "run", epochs=3, callbacks=[seen.append])
    run = train_tiny(tmp_path / "run", epochs=3, callbacks=[seen.append], resume=True)
    assert [(epoch.number, len(epoch.history)) for epoch in seen] == [(1, 1), (2, 2), (3, 3)]
    assert [e.metrics["train_loss"] for e in seen] == [m["train_loss"] for m in run.metrics]
    assert_same_weights(run, train_tiny(tmp_path / "plain", epochs=3))


def test_a_callback_ends_the_run_for_good(tmp_path):
    run = train_tiny(tmp_path, epochs=5, callbacks=[lambda epoch: epoch.number == 2])
    assert len(run.metrics) == 2 and run.training["finished"]
    assert train_tiny(tmp_path, epochs=5, resume=True).metrics == run.metrics


def test_patience_counts_across_a_resume(tmp_path):
    images, labels = bars(30, seed=1)
    data = {"train": bars(), "validation": (images, np.roll(labels, 1))}
    keywords = {"data": data, "epochs": 30, "patience": 3}
    keywords["settings"] = {"small_sample_correction": True}
    whole = train_tiny(tmp_path / "whole", **keywords)
    assert len(whole.metrics) < 30 and epochs_without_progress(whole.metrics) == 3
    interrupted(whole.metrics[-2]["step"], tmp_path / "run", **keywords)
    run = train_tiny(tmp_path / "run", resume=True, **keywords)
    assert len(run.metrics) == len(whole.metrics)
    assert_same_weights(run, whole)


def test_tensorboard_gets_the_metrics(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from torchcaps.checkpoint import read_run

    command = tiny_command(tmp_path / "run", save_bars(tmp_path / "bars.npz"))
    assert cli.main([*command, "--tensorboard"]) == 0
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("loss/train")
    losses = [line["train_loss"] for line in read_run(tmp_path / "run").metrics]
    assert [event.step for event in events] == [1, 2]
    assert [event.value for event in events] == pytest.approx(losses)
