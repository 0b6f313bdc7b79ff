"""A comparison's result as cells of text, and as the rows of its CSV files."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torchcaps.comparison.results import FIGURES, Outcome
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


def result_rows(result: Mapping[str, Any]) -> list[Iterable[Any]]:
    """The headings, and the figures of each row."""

    def line(row: Mapping[str, Any]) -> dict[str, Any]:
        found = {"model": row["model"]}
        for key in ("accuracy", "difference"):
            low, high = row[f"{key}_interval"] or (None, None)
            found |= {key: row[key], f"{key}_low": low, f"{key}_high": high}
        return found | {key: row[key] for key in ("verdict", "parameters", *FIGURES, "error")}

    lines = [line(row) for row in result["rows"]]
    return [lines[0], *(each.values() for each in lines)]


def case_rows(outcomes: Sequence[Outcome]) -> Iterator[Sequence[Any]]:
    """The headings, and for each seed and held-out case every finished row's answer."""
    finished = [outcome for outcome in outcomes if outcome.error is None]
    design = outcomes[0].design
    data, cases = design.data, design.cases
    yield ["seed", "fold", "case", "group", "label", *(each.row.name for each in finished)]
    for place, trial in enumerate(design.trials):
        columns = [cases.labels[trial.rows], *(each.answers[place] for each in finished)]
        named = [data.task.names(column, data.class_names) for column in columns]
        for row, *labels in zip(trial.rows, *named, strict=True):
            group = None if cases.groups is None else str(cases.groups[row])
            yield [trial.seed, trial.fold, cases.name(row), group, *map("|".join, labels)]
