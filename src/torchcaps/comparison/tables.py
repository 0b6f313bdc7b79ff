"""A comparison's result as cells of text, and as the rows of its CSV files."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torchcaps.comparison.metrics import TITLES
from torchcaps.comparison.results import FIGURES, Outcome
from torchcaps.inference.statistics import decimals, format_interval, format_percent


def cells(result: Mapping[str, Any]) -> list[Sequence[str]]:
    """The headings, and then each row."""
    rows, metric = result["rows"], result.get("metric", "accuracy")
    lines = [_cells(row, metric, result["count"]) for row in rows]
    headings = max((list(line) for line in lines), key=len)
    return [headings, *([line.get(heading, "") for heading in headings] for line in lines)]


def _cells(row: Mapping[str, Any], metric: str, count: int) -> dict[str, str]:
    """By heading. The interval follows the figure that is judged by."""
    line = {"model": row["model"]}
    if row["error"] is not None:
        return line | {"accuracy": "failed"}
    for key, title in TITLES.items():
        if row.get(f"{key}_interval"):
            line[title] = format_percent(row[key], count)
        if key == metric:
            line["95% interval"] = format_interval(row[f"{key}_interval"], count)
    collapsed = [run["collapsed"] for run in row.get("runs", ())]
    if any(collapsed):
        share = "" if all(collapsed) else f" in {sum(collapsed)} of {len(collapsed)}"
        line["accuracy"] += f" (collapsed{share})"
    seconds = row["seconds"]
    time = f"{seconds / 60:.0f} min" if seconds >= 600 else f"{seconds:.{int(seconds < 10)}f} s"
    verdict = "" if row["verdict"] is None else _difference(row, decimals(count))
    if (balanced := row.get("balanced")) and _differs(balanced, row, count):
        verdict += f"; balanced accuracy {_difference(balanced, decimals(count))}"
    against = "" if metric == "accuracy" else f"{TITLES[metric]} "
    line |= {"parameters": f"{row['parameters']:,}", "time": time}
    return line | {f"{against}against the first row": verdict}


def _differs(one: Mapping[str, Any], other: Mapping[str, Any], count: int) -> bool:
    """In the verdict, or by more than one case."""
    gap = abs(one["difference"] - other["difference"])
    return one["verdict"] != other["verdict"] or gap * count > 1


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
        found |= {key: row[key] for key in ("verdict", "parameters", *FIGURES, "error")}
        return found | {"metric": result["metric"], "collapsed": row["collapsed"]}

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
