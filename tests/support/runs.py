"""Tiny trainings, in this process or in one that can be killed."""

import faulthandler
import multiprocessing
import os
import signal
import socket
import sys
import warnings
from pathlib import Path

import numpy as np
import torch

from torchcaps import TorchcapsWarning, cli, load
from torchcaps.training import train
from torchcaps.training.learner import Learner

_CAPSULES = {"channels": 2, "primary_size": 4, "capsule_size": 4, "decoder_hidden": [4, 4]}
TINY = {
    "capsnet": {"stem_channels": 4, **_CAPSULES},
    "ar-capsnet": {"stem_channels": 4, **_CAPSULES},
    "ar-capsnet-small": {"stem_channels": 4, **_CAPSULES},
    "capsnet-small": {"stem_channels": 4, **_CAPSULES},
    "cnn-small": {"stem_channels": 4, "hidden": 16},
    "efficient-capsnet": {**_CAPSULES, "stem_channels": 4, "channels": 4, "momentum": 0.1},
    "capsule-head": {"stem_channels": 4, "channels": 2, "primary_size": 8, "capsule_size": 4},
    "pooled-head": {"stem_channels": 4, "heads": 2, "head_size": 4},
    "cnn": {"stem_channels": 2, "hidden": 16},
}
MODELS = list(TINY)
RECIPE = str(Path(__file__).with_name("tiny_recipe.toml"))


def bars(count=48, classes=("top", "middle", "bottom"), *, side=12, seed=0):
    """Noisy dark pictures, as bytes, with a bright bar at a height that gives their class."""
    noise = np.random.RandomState(seed)
    images = noise.randint(0, 40, (count, side, side)).astype(np.uint8)
    indices = np.arange(count) % len(classes)
    for image, index in zip(images, indices, strict=True):
        row = 1 + (index * (side - 4)) // max(len(classes) - 1, 1)
        image[row : row + 2, 2:-2] = 230
    return images, np.array(list(classes))[indices]


def save_bars(path, count=48, **keywords):
    images, labels = bars(count, **keywords)
    np.savez(path, images=images, labels=labels)
    return Path(path)


def train_tiny(out, model="cnn", data=None, *, options=None, quiet=True, **keywords):
    """Trains for two epochs of three steps, unless the keywords say otherwise."""
    keywords = {"epochs": 2, "batch_size": 16, "precision": "float32", "device": "cpu", **keywords}
    keywords.setdefault("recipe", RECIPE)
    with warnings.catch_warnings():
        if quiet:  # So short a training rightly warns that it has learned nothing.
            warnings.simplefilter("ignore", TorchcapsWarning)
        return train(
            model,
            bars() if data is None else data,
            out=out,
            options=TINY[model] | (options or {}),
            progress=False,
            **keywords,
        )


def tiny_command(out, data, model="cnn", epochs=2, recipe=RECIPE):
    """The arguments of `torchcaps` that match `train_tiny`."""
    options = [f"--option={name}={value}" for name, value in TINY[model].items()]
    places = ["--model", model, "--data", str(data), "--out", str(out), "--recipe", recipe]
    machine = ["--precision", "float32", "--device", "cpu"]
    return ["train", *places, "--epochs", str(epochs), "--batch-size", "16", *machine, *options]


def assert_same_weights(run, other, tolerance=0.0):
    torch.testing.assert_close(
        load(run).state_dict(), load(other).state_dict(), rtol=0, atol=tolerance
    )


def without_timing(metrics):
    return [{k: v for k, v in line.items() if "second" not in k} for line in metrics]


def before_step(patch, number, action):
    """Has `action(learner)` run just before the step of this number, counted from 0."""
    real = Learner.step

    def step(learner, batch, step, *rest):
        if step == number:
            action(learner)
        return real(learner, batch, step, *rest)

    patch(Learner, "step", step)


def interrupt(_learner):
    signal.raise_signal(signal.SIGINT)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


class Command:
    """`torchcaps ARGUMENTS` in a process of its own, forked from a server that has loaded torch.

    Args:
        arguments: Those of the command.
        log: The file that takes its output.
        signal_at: (step, signal): the process sends itself that signal before that step.
        largest_file: The size in bytes beyond which a write fails, as on a full disk.
        environment: Variables to set.
    """

    def __init__(self, arguments, log, *, signal_at=None, largest_file=None, environment=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "torchcaps.cli", "torchcaps.training"])
        self._log = Path(log)
        settings = (signal_at, largest_file, environment or {}, torch.get_num_threads())
        self._process = context.Process(target=_run, args=(arguments, log, *settings), daemon=True)
        self._process.start()

    def wait(self):
        """The exit status and the output."""
        self._process.join()
        return self._process.exitcode, self._log.read_text()


def _run(arguments, log, signal_at, largest_file, environment, threads):
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.dump_traceback_later(120, exit=True, file=2)  # A hang fails, and shows where.
    os.environ.update(environment)
    torch.set_num_threads(1 if "RANK" in environment else threads)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if signal_at:
        before_step(setattr, signal_at[0], lambda _: os.kill(os.getpid(), signal_at[1]))
    if largest_file:
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    sys.exit(cli.main(arguments))
