import errno
import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest
from support.runs import (
    TINY,
    Command,
    assert_same_weights,
    bars,
    before_step,
    interrupt,
    save_bars,
    tiny_command,
    train_tiny,
    without_timing,
)

from torchcaps import TorchcapsError, TorchcapsWarning, cli, create_model, load, save
from torchcaps.checkpoint import read_run
from torchcaps.checkpoint.folder import locked
from torchcaps.checkpoint.layout import read_tensors
from torchcaps.training import recipe_files


def assert_same_run(folder, other):
    assert (folder / "model.safetensors").read_bytes() == (other / "model.safetensors").read_bytes()
    assert without_timing(read_run(folder).metrics) == without_timing(read_run(other).metrics)
    assert read_run(folder).training["finished"]
    assert sorted(os.listdir(folder)) == sorted(os.listdir(other))  # noqa: PTH208


def stop_at(step, *arguments, **keywords):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_step(patch.setattr, step, interrupt)
        train_tiny(*arguments, **keywords)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("whole")).path


@pytest.mark.parametrize(
    ("model", "keywords"),
    [
        ("capsnet", {}),
        ("capsnet", {"precision": "float16"}),
        ("ar-capsnet", {"precision": "bfloat16", "settings": {"average": 0.9}}),
        ("ar-capsnet", {"recipe": "paper", "settings": {"augmentation.rotation": 20}}),
        ("ar-capsnet-small", {"recipe": "digits"}),
        ("cnn", {"precision": "float16", "settings": {"optimizer": "muon", "clip_norm": 1}}),
        ("cnn", {"settings": {"optimizer": "adamw", "weight_decay": 0.1}}),
    ],
    ids=str,
)
def test_a_run_stopped_again_and_again_ends_the_same(model, keywords, tmp_path):
    train_tiny(tmp_path / "whole", model, **keywords)
    for step in (0, 2, 3, 5):
        stop_at(step, tmp_path / "run", model, resume=True, **keywords)
        _, notes = read_tensors(tmp_path / "run/resume.safetensors")
        assert notes["position"]["step"] == step + 1
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    train_tiny(tmp_path / "run", model, resume=True, **keywords)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("overwrite", [False, True])
def test_the_folder_resumes_from_every_moment(overwrite, whole, tmp_path, monkeypatch):
    """Copies the folder as a kill would leave it, before each change to a file."""
    run, moments = tmp_path / "run", []
    if overwrite:
        stop_at(4, run, seed=1)

    def copying_first(real):
        def changed(*arguments, **keywords):
            moments.append(shutil.copytree(run, tmp_path / str(len(moments))))
            return real(*arguments, **keywords)

        return changed

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying_first(Path.replace))
        patch.setattr(Path, "unlink", copying_first(Path.unlink))
        train_tiny(run, overwrite=overwrite, checkpoint_seconds=0)
    assert len(moments) > 12
    for moment in moments:
        if (moment / "model.safetensors").exists():
            load(moment)
        train_tiny(moment, resume=True, overwrite=overwrite)
        assert_same_run(moment, whole)


@pytest.mark.parametrize("failing", [0, 2, 6, 8, 10, 12])
def test_a_full_disk_loses_nothing(failing, whole, tmp_path, monkeypatch):
    calls, real = itertools.count(), os.fsync

    def fsync(descriptor):
        if next(calls) >= failing:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    with monkeypatch.context() as patch, pytest.raises(TorchcapsError, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        train_tiny(tmp_path, checkpoint_seconds=0)
    assert not list(tmp_path.glob(".*partial"))
    train_tiny(tmp_path, resume=True)
    assert_same_run(tmp_path, whole)


@pytest.mark.parametrize(
    ("fault", "status", "message", "resumed"),
    [
        ({"signal_at": (3, signal.SIGINT)}, 130, "--resume continues", "after step 4"),
        ({"signal_at": (3, signal.SIGTERM)}, 143, "--resume continues", "after step 4"),
        ({"signal_at": (4, signal.SIGKILL)}, -9, "Epoch 1/2", "after step 3"),
        ({"signal_at": (1, signal.SIGKILL)}, -9, "Model: cnn", "Epoch 1/2"),
        ({"largest_file": 20_000}, 1, "cannot write", "Epoch 1/2"),
    ],
    ids=["ctrl-c", "sigterm", "kill", "kill before any checkpoint", "failed write"],
)
def test_a_real_process_is_stopped(fault, status, message, resumed, whole, tmp_path, capsys):
    command = tiny_command(tmp_path / "run", save_bars(tmp_path / "bars.npz"))
    found, output = Command(command, tmp_path / "log", **fault).wait()
    assert found == status and message in output and "Traceback" not in output
    assert cli.main([*command, "--resume"]) == 0
    assert resumed in capsys.readouterr().err
    assert_same_run(tmp_path / "run", whole)


def test_two_trainings_cannot_share_a_folder(tmp_path):
    command = tiny_command(tmp_path / "run", save_bars(tmp_path / "bars.npz"))
    with locked(tmp_path / "run"):
        status, output = Command([*command, "--overwrite"], tmp_path / "log").wait()
    assert status == 1 and "another training writes to it" in output
    assert not (tmp_path / "run/run.json").exists()


def test_the_folder_is_locked_while_it_trains(tmp_path, monkeypatch):
    before_step(monkeypatch.setattr, 4, lambda _: train_tiny(tmp_path, resume=True))
    with pytest.raises(TorchcapsError, match="in use"):
        train_tiny(tmp_path)


def test_a_finished_run_is_left_as_it_is(whole, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    with pytest.raises(TorchcapsError, match="already holds a run"):
        train_tiny(run, seed=1)
    assert train_tiny(run, resume=True).metrics == read_run(whole).metrics
    (run / "report.html").write_text("mine")
    assert len(train_tiny(run, epochs=1, overwrite=True).metrics) == 1
    assert (run / "report.html").read_text() == "mine"


@pytest.mark.parametrize("name", ["run.json", "model.safetensors", "metrics.jsonl"])
def test_what_is_not_a_run_is_never_overwritten(name, tmp_path):
    (tmp_path / name).write_text('{"format_version": 1}')
    with pytest.raises(TorchcapsError, match="not a torchcaps run"):
        train_tiny(tmp_path, overwrite=True)
    with pytest.raises(TorchcapsError, match="is a file"):
        train_tiny(tmp_path / name, overwrite=True)
    assert (tmp_path / name).read_text() == '{"format_version": 1}'


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epochs": 3}, "epochs was 2 and is 3"),
        ({"seed": 1}, "seed was 0 and is 1"),
        ({"options": {"hidden": 3}}, "options.hidden was 16 and is 3"),
        ({"data": bars(seed=1)}, "other data"),
    ],
)
def test_another_command_does_not_resume(change, message, whole):
    with pytest.raises(TorchcapsError, match=message):
        train_tiny(whole, resume=True, **change)


def test_a_saved_model_has_nothing_to_resume(tmp_path):
    save(create_model("cnn", **TINY["cnn"]), tmp_path)
    with pytest.raises(TorchcapsError, match="no training to resume"):
        train_tiny(tmp_path, resume=True)


@pytest.mark.parametrize("name", ["resume.safetensors", "model.safetensors"])
def test_a_truncated_checkpoint_is_an_error_and_not_a_fresh_start(name, tmp_path):
    stop_at(3, tmp_path)
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size - 10)
    with pytest.raises(TorchcapsError, match=f"cannot resume: .*{name} is damaged or cut short"):
        train_tiny(tmp_path, resume=True)


def test_a_run_keeps_its_recipe_when_the_shipped_one_changes(tmp_path, monkeypatch):
    whole = train_tiny(tmp_path / "whole", recipe="default").path
    stop_at(1, tmp_path / "run", recipe="default")
    monkeypatch.setattr(recipe_files, "_shipped", lambda *_: {"base": "none", "validation": 0.5})
    train_tiny(tmp_path / "run", recipe="default", resume=True)
    assert_same_weights(tmp_path / "run", whole)


def test_resuming_in_another_precision_warns(tmp_path):
    stop_at(1, tmp_path)
    with pytest.warns(TorchcapsWarning) as caught:
        train_tiny(tmp_path, resume=True, precision="bfloat16", quiet=False)
    assert "precision was float32 and is bfloat16" in str(caught[0].message)
