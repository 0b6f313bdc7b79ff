"""Runs `torchcaps train` as a user would, and records what it cost and what it reached."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import figures

from torchcaps import load
from torchcaps.checkpoint import read_run
from torchcaps.training import info


def train(flags: Sequence[str], data: str, folder: Path) -> dict[str, Any]:
    """Trains, or goes on from where an earlier call stopped. The test split is left alone."""
    command = ["train", *flags, "--data", data, "--out", str(folder), "--resume"]
    fresh = not folder.exists()
    process = subprocess.Popen([sys.executable, "-m", "torchcaps", *command])
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"torchcaps {' '.join(command)} failed")
    run, found = read_run(folder), info()
    machine = run.training["machine"]
    seconds = sum(epoch["seconds"] for epoch in run.metrics)
    seen = sum(epoch["train_count"] for epoch in run.metrics)
    return {
        "flags": " ".join(flags),
        "parameters": sum(parameter.numel() for parameter in load(folder).parameters()),
        "epochs": round(seen / run.training["data"]["train"], 1),
        "seconds": round(seconds),
        "outside_step": round(1 - sum(each["step_seconds"] for each in run.metrics) / seconds, 4),
        "peak_gb": figures.peak_gb(usage) if fresh else None,
        "hardware": f"{found['processor']}, {machine['threads']} threads"
        if machine["device"] == "cpu"
        else machine["device"],
        "precision": machine["precision"],
        "validation": run.metrics[run.training["kept_epoch"] - 1].get("validation_accuracy"),
    }
