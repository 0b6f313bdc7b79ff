"""A comparison's result as cells of text, and as CSV."""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from torchcaps import files
from torchcaps.comparison.results import FIGURES, Outcome
from torchcaps.inference.predictions_csv import as_text
from torchcaps.inference.statistics import decimals, format_interval, format_percent

_HEADINGS = ("model", "accuracy", "95% interval", "parameters", "time", "against the first row")


def cells(result: Mapping[str, Any]) -> list[Sequence[str]]:
    """The headings, and then each row."""
    return [_HEADINGS, *(_cells(row, result["count"]) for row in result["rows"])]


def _cells(row: Mapping[str, Any], count: int) -> list[str]:
    if row["error"] is not None:
        return [row["model"], "failed", "", "", "", ""]
    seconds = row["seconds"]
    return [
        row["model"],
        format_percent(row["accuracy"], count),
        format_interval(row["accuracy_interval"], count),
        f"{row['parameters']:,}",
        f"{seconds / 60:.0f} min" if seconds >= 600 else f"{seconds:.{int(seconds < 10)}f} s",
        "" if row["verdict"] is None else _difference(row, decimals(count)),
    ]


def _difference(row: Mapping[str, Any], places: int) -> str:
    """`better: +5 points (+1 to +9)`, with the interval rounded outwards."""
    low, high = row["difference_interval"]
    if low * high > 0:  # Enough digits that an interval which excludes zero is seen to.
        places = max(places, math.ceil(-math.log10(100 * min(abs(low), abs(high)))))
    scale = 10 ** (places + 2)
    steps = round(row["difference"] * scale), math.floor(low * scale), math.ceil(high * scale)
    mean, low, high = (f"{n / 10**places:{'+' if n else ''}.{places}f}" for n in steps)
    return f"{row['verdict']}: {mean} points ({low} to {high})"


def write_results(path: Path, result: Mapping[str, Any]) -> None:
    """A line for each row."""

    def line(row: Mapping[str, Any]) -> dict[str, Any]:
        found = {"model": row["model"]}
        for key in ("accuracy", "difference"):
            low, high = row[f"{key}_interval"] or (None, None)
            found |= {key: row[key], f"{key}_low": low, f"{key}_high": high}
        return found | {key: row[key] for key in ("verdict", "parameters", *FIGURES, "error")}

    lines = [line(row) for row in result["rows"]]
    _write(path, [lines[0], *(each.values() for each in lines)])


def write_cases(path: Path, outcomes: Sequence[Outcome]) -> None:
    """A line for each seed and held-out case, with every finished row's answer."""
    finished = [outcome for outcome in outcomes if outcome.error is None]
    design = outcomes[0].design
    names, cases = design.data.class_names, design.cases

    def named(labels: Tensor) -> list[str]:
        if labels.dim() == 1:
            return [names[index] for index in labels.tolist()]
        return ["|".join(names[j] for j in row.nonzero()[:, 0].tolist()) for row in labels]

    def lines() -> Iterator[Sequence[Any]]:
        yield ["seed", "fold", "case", "group", "label", *(each.row.name for each in finished)]
        for place, trial in enumerate(design.trials):
            columns = [cases.labels[trial.rows], *(each.answers[place] for each in finished)]
            for row, *labels in zip(trial.rows, *map(named, columns), strict=True):
                group = None if cases.groups is None else str(cases.groups[row])
                yield [trial.seed, trial.fold, cases.name(row), group, *labels]

    _write(path, lines())


def _write(path: Path, lines: Iterable[Iterable[Any]]) -> None:
    table = io.StringIO()
    writer = csv.writer(table, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([as_text(c) if isinstance(c, str) else c for c in line] for line in lines)
    text = table.getvalue()
    with files.replacing(path) as temporary:
        encoding = "ascii" if text.isascii() else "utf-8-sig"
        temporary.write_bytes(text.encode(encoding, "backslashreplace"))
