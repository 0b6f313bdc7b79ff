"""Runs an experiment's comparisons, and copies their figures to a file in experiments/results/.

A run's figures are named COMPARISON/ROW. `compare` continues after an interruption, and neither
trains nor scores a run twice.
"""

import argparse
import logging
import resource
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import figures
import numpy as np
from torch import Tensor

from torchcaps.checkpoint import read_run
from torchcaps.cli.terminal import show_table
from torchcaps.comparison import compare
from torchcaps.comparison.design import Design
from torchcaps.comparison.intervals import interval
from torchcaps.comparison.tables import cells
from torchcaps.data import Data, Split, load_data
from torchcaps.inference.scoring import score
from torchcaps.inference.statistics import accuracy_interval, difference_interval
from torchcaps.models import Classifier
from torchcaps.training import info

PEAK = "peak.json"
PAIRED = ("accuracy", "accuracy_interval", "difference", "difference_interval")


class Comparison:
    """`compare`'s rows by name, and its keywords. With several seeds, a name holds `{seed}`.

    With `memory`, each row first trains in a process of its own, whose peak is recorded.
    """

    def __init__(self, rows: Mapping[str, Any], *, memory: bool = False, **keywords: Any) -> None:
        self.rows, self.memory, self.keywords = rows, memory, keywords


def parser(description: str, name: str) -> argparse.ArgumentParser:
    """The flags that `run` reads; `name` gives the default folder and results file."""
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("names", nargs="*", help="COMPARISON or COMPARISON/ROW; all by default")
    flags.add_argument("--runs", type=Path, default=Path("runs", name), help="for the run folders")
    figures.declare_flags(flags, name)
    flags.add_argument("--tune", action="store_true", help="score validation images; save nothing")
    return flags


def run(
    comparisons: Mapping[str, Comparison],
    data_of: Callable[[str], Any],
    arguments: argparse.Namespace,
) -> None:
    """Runs the chosen rows of each comparison on its data. `data_of` must pickle."""
    known = {f"{name}/{row}" for name, each in comparisons.items() for row in each.rows}
    chosen = set(arguments.names or comparisons)
    if unknown := chosen - known - comparisons.keys():
        sys.exit(f"unknown run {unknown.pop()!r}: expected some of {', '.join(comparisons)}")
    for name, each in comparisons.items():
        if rows := {key: row for key, row in each.rows.items() if {name, f"{name}/{key}"} & chosen}:
            _run(name, rows, each, data_of, arguments)


def _run(
    name: str,
    rows: Mapping[str, Any],
    comparison: Comparison,
    data_of: Callable[[str], Any],
    arguments: argparse.Namespace,
) -> None:
    folder = arguments.runs / "tuning" / name if arguments.tune else arguments.runs / name
    keywords = {"out": folder, **comparison.keywords}
    if comparison.memory and not arguments.tune:
        for row in rows.values():
            with ProcessPoolExecutor(1, max_tasks_per_child=1) as process:
                process.submit(_measure_peak, row, data_of, name, keywords).result()
    data = _for_tuning(data_of(name)) if arguments.tune else data_of(name)
    for seeds in range(1, keywords.get("seeds", 1) + 1):  # Each is recorded as it ends.
        found = compare_all(rows, data, **keywords | {"seeds": seeds})
        for key, row in {} if arguments.tune else found.items():
            title = f"{name}/{key.format(seed=seeds - 1)}"
            figures.record(arguments, title, _figures(row, row["runs"][-1]))


def compare_all(rows: Mapping[str, Any], data: Any, out: Path, **keywords: Any) -> dict[str, Any]:
    """Prints `compare`'s table, and gives its rows by name. Exits if one of them failed."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("torchcaps").setLevel(logging.INFO)
    result = compare(list(rows.values()), data, out=out, metric="accuracy", **keywords)
    print(f"\n{out.name}")
    show_table(cells(result))
    if any(row["error"] for row in result["rows"]):
        sys.exit(f"a row of {out.name} failed")
    return dict(zip(rows, result["rows"], strict=True))


def hits(model: Classifier, images: Split | Tensor, labels: Tensor) -> np.ndarray:
    """1 where the answer is right."""
    return (score(model, images).argmax(1) == labels).double().numpy()


def paired(right: np.ndarray, control: np.ndarray | None, design: Design) -> dict[str, Any]:
    """`compare`'s figures for hits [seeds, cases] that it did not score itself."""
    found = [right.mean(), interval(right, design, accuracy_interval, 0.0), None, None]
    if control is not None:
        gains = right - control
        found[2:] = gains.mean(), interval(gains, design, difference_interval, -1.0)
    return dict(zip(PAIRED, found, strict=True))


def cost(row: Mapping[str, Any]) -> dict[str, Any]:
    """A row's size and machine, and the mean length of its runs."""
    runs = [_figures(row, each) for each in row["runs"]]
    same = {key: runs[0][key] for key in ("model", "parameters", "hardware", "precision")}
    return same | {key: round(fmean(r[key] for r in runs), 1) for key in ("epochs", "seconds")}


def _for_tuning(source: Any) -> Data:
    """The data with validation images in place of its test split."""
    data = load_data(source)
    held = data.with_validation(0.1, seed=0)
    return replace(held, test=held.validation, validation=data.validation)


def _measure_peak(
    row: Any, data_of: Callable[[str], Any], name: str, keywords: Mapping[str, Any]
) -> None:
    for each in compare([row], data_of(name), **keywords)["rows"][0]["runs"]:
        if not (path := Path(each["path"], PEAK)).exists():  # Else an earlier call trained it.
            figures.add(path, "gb", figures.peak_gb(resource.getrusage(resource.RUSAGE_SELF)))


def _figures(row: Mapping[str, Any], scored: Mapping[str, Any]) -> dict[str, Any]:
    run = read_run(scored["path"])
    machine, seconds = run.training["machine"], scored["seconds"]
    seen = sum(epoch["train_count"] for epoch in run.metrics)
    return {
        "model": row["model"],
        "parameters": row["parameters"],
        "epochs": round(seen / run.training["data"]["train"], 1),
        "seconds": round(seconds),
        "outside_step": round(1 - sum(each["step_seconds"] for each in run.metrics) / seconds, 4),
        "peak_gb": figures.read(run.path / PEAK).get("gb"),
        "hardware": f"{info()['processor']}, {machine['threads']} threads"
        if machine["device"] == "cpu"
        else machine["device"],
        "precision": machine["precision"],
        "validation": run.metrics[scored["kept_epoch"] - 1].get("validation_accuracy"),
        "test": scored["accuracy"],
    } | {key: scored[key] for key in ("top_k_accuracy", "top_k_recall") if key in scored}
