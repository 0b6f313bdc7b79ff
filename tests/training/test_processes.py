import os
import signal
import subprocess
import sys

import pytest
import torch
from support.runs import (
    LOOPBACK,
    Command,
    assert_same_weights,
    free_port,
    save_bars,
    tiny_command,
    without_timing,
)

from torchcaps import cli, load
from torchcaps.checkpoint import read_run
from torchcaps.training.batch_norm import norm_layers


def in_two_processes(command, tmp_path, signal_at=None):
    """Each rank's status and output; the second gets the signal."""
    group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [
        Command(
            command,
            tmp_path / f"log-{rank}",
            signal_at=signal_at if rank else None,
            environment=group | LOOPBACK | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
        )
        for rank in range(2)
    ]
    return [rank.wait() for rank in ranks]


def assert_follows(together, alone):
    assert_same_weights(together, alone, tolerance=1e-5)
    lines = (without_timing(read_run(run).metrics) for run in (together, alone))
    for two, one in zip(*lines, strict=True):
        assert two == pytest.approx(one | {"world_size": 2}, rel=1e-5)


def test_torchrun_follows_one_process(tmp_path):
    # Batches of 15, 14 and 14, and 5 validation images: the shards are uneven.
    data = save_bars(tmp_path / "bars.npz")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", "torchcaps"]
    done = subprocess.run(
        [*launcher, *tiny_command(tmp_path / "two", data, "capsnet")],
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("holds the capsnet") == done.stderr.count("Epoch 2/2: loss") == 1
    assert cli.main(tiny_command(tmp_path / "one", data, "capsnet")) == 0
    assert_follows(tmp_path / "two", tmp_path / "one")


def test_a_process_may_have_no_image_in_a_step_or_in_validation(tmp_path):
    data = save_bars(tmp_path / "bars.npz", 6)
    commands = [tiny_command(tmp_path / name, data, "capsnet") for name in ("one", "two")]
    for command in commands:
        command[command.index("--batch-size") + 1] = "2"
    assert cli.main(commands[0]) == 0
    assert [status for status, _ in in_two_processes(commands[1], tmp_path)] == [0, 0]
    assert read_run(tmp_path / "two").training["data"]["train"] == 5
    assert_follows(tmp_path / "two", tmp_path / "one")


def test_two_processes_resume_after_one_is_stopped_or_killed(tmp_path):
    data = save_bars(tmp_path / "bars.npz")
    whole, run = (tiny_command(tmp_path / name, data, "ar-capsnet", 3) for name in ("whole", "run"))
    whole, run = ([*command, "--set", "batch_norm=measured"] for command in (whole, run))
    in_two_processes(whole, tmp_path)
    first, second = in_two_processes(run, tmp_path, signal_at=(1, signal.SIGTERM))
    assert (first[0], second[0]) == (130, 143)
    first, second = in_two_processes([*run, "--resume"], tmp_path, signal_at=(4, signal.SIGKILL))
    assert (first[0], second[0]) == (1, -9) and "after step 2" in first[1]
    assert "another process has stopped" in first[1] and "Traceback" not in first[1]
    for status, output in in_two_processes(run, tmp_path):
        assert status == 1 and "already holds a run" in output
    first, second = in_two_processes([*run, "--resume"], tmp_path)
    assert (first[0], second[0]) == (0, 0) and "after step 3" in first[1]
    assert_same_weights(tmp_path / "run", tmp_path / "whole")


def test_two_processes_measure_batch_norm_on_the_images_of_both(tmp_path):
    data, still = save_bars(tmp_path / "bars.npz"), ["--lr", "1e-12", "--set", "validation=0"]
    still += ["--set", "batch_norm=measured"]
    one, two = (
        tiny_command(tmp_path / name, data, "capsule-head", 1) + still for name in ("one", "two")
    )
    assert cli.main(one) == 0
    assert [status for status, _ in in_two_processes(two, tmp_path)] == [0, 0]
    # The first layer's input does not depend on how a batch is shared out.
    first = (next(iter(norm_layers(load(tmp_path / n)).values())) for n in ("one", "two"))
    torch.testing.assert_close(*(layer.running_mean for layer in first), rtol=1e-5, atol=1e-7)


def test_two_processes_agree_on_the_end_of_a_timed_run(tmp_path):
    command = tiny_command(tmp_path / "run", save_bars(tmp_path / "bars.npz"), "ar-capsnet-small")
    at = command.index("--epochs")
    command[at : at + 2] = ["--minutes", "0.005", "--set", "optimizer=muon"]
    assert [status for status, _ in in_two_processes(command, tmp_path)] == [0, 0]
    assert read_run(tmp_path / "run").training["finished"]
