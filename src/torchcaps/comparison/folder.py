"""A comparison's folder, and whether a command continues the comparison in it."""

import json
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torchcaps import files
from torchcaps.checkpoint import layout
from torchcaps.checkpoint.migration import upgraded_comparison
from torchcaps.comparison import identity, page, tables
from torchcaps.comparison.results import Outcome
from torchcaps.errors import TorchcapsError
from torchcaps.inference.csv_files import write_rows
from torchcaps.messages import notice
from torchcaps.training.resuming import describe_changes

RECORD = "comparison.json"
JSON, CSV, PAGE, CASES = "results.json", "results.csv", "results.html", "cases.csv"


def read_record(folder: Path, request: Mapping[str, Any]) -> dict[str, Any]:
    """The record of this very comparison, which is empty in a folder where it can start."""
    path = folder / RECORD
    if os.path.lexists(folder) and not folder.is_dir():
        raise TorchcapsError(f"{folder} is a file, and a comparison needs a folder")
    if not os.path.lexists(path):
        for name in (JSON, CSV, PAGE, CASES, layout.RECORD):
            if os.path.lexists(folder / name):
                raise TorchcapsError(
                    f"{folder} holds {name} but no comparison, and is left alone: "
                    "choose another --out"
                )
        return {"format_version": layout.FORMAT_VERSION, "request": request, "data": {}, "rows": {}}
    record = upgraded_comparison(layout.read_json(path))
    if not all(isinstance(record.get(key), dict) for key in ("request", "data", "rows")):
        raise TorchcapsError(f"{path} is damaged: it is not the record of a comparison")
    if changes := describe_changes(record["request"], request):
        raise TorchcapsError(
            f"{folder} holds another comparison: {changes}. Repeat its command to continue it, "
            "or choose another --out"
        )
    return record


def register(folder: Path, request: Mapping[str, Any], outcomes: Sequence[Outcome]) -> list[Path]:
    """Records the comparison, and returns the folder of each row's runs.

    A row that was ever trained here with the same settings and network gets that folder again, and
    any other a new one. So rows can be added, dropped or mended, and no result is taken for
    another's.
    """
    record = read_record(folder, request)
    designs = {json.dumps(each.row.record["data"]): each.design for each in outcomes}
    if record["data"] and not designs.keys() & record["data"].keys():
        raise TorchcapsError(
            f"{folder} holds a comparison whose rows all read the data at another image_size or "
            "fit: keep one of them, or choose another --out"
        )
    for reading, design in designs.items():
        if record["data"].setdefault(reading, found := design.fingerprint()) != found:
            raise TorchcapsError(
                f"{folder} holds a comparison on other data: its images, labels, groups or data "
                f"options are not those of {design.data.source} now. Choose another --out"
            )
    listed = set(record["rows"])
    places = [_place(folder, record, outcome) for outcome in outcomes]
    _align(folder, record, listed, dict(zip(places, outcomes, strict=True)))
    files.write_json(folder / RECORD, record)
    return places


def _align(
    folder: Path, record: Mapping[str, Any], listed: set[str], outcomes: Mapping[Path, Outcome]
) -> None:
    """Runs that are yet to be trained must not have better defaults than those beside them."""
    former = next((each for each in outcomes.values() if each.defaults), None)
    for place, outcome in outcomes.items():
        runs = [place / trial.name for trial in outcome.design.trials]
        begun = [(run / layout.RECORD).exists() for run in runs]
        network = record["networks"][place.name]
        if not all(begun) and identity.reads_pixels_otherwise(runs[0], network):
            former = outcome
        elif begun[0] or former is None:
            continue
        elif place.name in listed:  # The comparison was interrupted before this row's turn.
            outcome.defaults = {k: v for k, v in former.defaults.items() if "options." not in k}
            continue
        raise TorchcapsError(
            f"{former.row.name} in {folder} was trained with an earlier release's defaults, so new "
            f"runs of {outcome.row.name} cannot be compared with it: choose another --out"
        )


def _place(folder: Path, record: dict[str, Any], outcome: Outcome) -> Path:
    rows, networks = record["rows"], record.setdefault("networks", {})
    row, trial = outcome.row, outcome.design.trials[0]
    make_plan = partial(row.plan, trial, "reference")  # The same on every machine.
    network, changed = identity.identify(make_plan), None
    for name in [name for name, recorded in rows.items() if recorded == row.record]:
        if name in networks:
            changed = identity.change(networks[name], network)
        else:
            first = folder / name / trial.name
            changed = identity.change_since(first, network, make_plan().model, trial)
        if not changed:
            break
    else:
        name = f"{len(rows) + 1}-{row.model}"
    if changed:
        notice("%s has changed (%s), so it is trained anew in %s.", row.name, changed, name)
    rows[name], networks[name] = row.record, network | networks.get(name, {})
    outcome.defaults = identity.earlier_defaults(folder / name / trial.name, row.model, network)
    return folder / name


def write_results(folder: Path, result: Mapping[str, Any], outcomes: Sequence[Outcome]) -> None:
    files.write_json(folder / JSON, result)
    write_rows(folder / CSV, tables.result_rows(result))
    write_rows(folder / CASES, tables.case_rows(outcomes))
    files.write_text(folder / PAGE, page.render(result))
