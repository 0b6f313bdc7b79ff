"""The small files of figures in experiments/results/, from which docs/results.md is built."""

import argparse
import json
import resource
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).with_name("results")


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def declare_flags(parser: argparse.ArgumentParser, name: str | None) -> None:
    """The flags that `record` reads; `name` gives the default file."""
    default = name and FOLDER / f"{name}.json"
    parser.add_argument("--results", type=Path, default=default, help="the JSON file of figures")
    parser.add_argument("--overwrite", action="store_true", help="replace recorded figures")


def record(given: argparse.Namespace, name: str, result: dict[str, Any]) -> None:
    """Keeps a figure that is recorded: its run may be gone, or have been on another machine."""
    recorded = read(given.results).get(name)
    if recorded is None or given.overwrite:
        add(given.results, name, result)
    elif recorded != json.loads(json.dumps(result)):
        print(f"{given.results} keeps its {name}; --overwrite records {result}", file=sys.stderr)


def add(path: Path, name: str, result: dict[str, Any]) -> None:
    """Replaces the file in one step, so that an interruption cannot lose earlier results."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(read(path) | {name: result}, indent=1) + "\n", encoding="utf-8")
    draft.replace(path)


def peak_gb(usage: resource.struct_rusage) -> float:
    return round(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, 2)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
