"""Filling the page's templates."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jinja2 import Environment, PackageLoader, StrictUndefined

from torchcaps.analysis.attribution import VOTES
from torchcaps.analysis.drawing import MAX_CURVES
from torchcaps.analysis.report import charts, pictures, routing_maps
from torchcaps.analysis.report.figures import Figures
from torchcaps.analysis.report.findings import MAX_PERTURBED_VALUES, Findings
from torchcaps.inference.statistics import decimals, format_interval, format_percent, roc_curve
from torchcaps.messages import NOUNS

# Control characters, overrides of the writing direction, and the stand-ins for undecodable bytes.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def render(findings: Findings, figures: Figures) -> str:
    """The whole page."""
    environment = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=_number, percent=_percent, share=_share, area=_area, interval=format_interval
    )
    split, shape = findings.subject.split, findings.subject.model.config.input_shape
    dims, routing, decoded = len(shape) - 1, findings.example_routing, findings.decoded
    environment.globals.update(
        zip=zip,
        charts=charts,
        pictures=pictures,
        input_at=lambda row: split.images([row])[0].numpy(),
        noun=NOUNS[dims],
    )
    names, draws = figures["class_names"], decoded and figures["decoder"]["beats_mean_picture"]
    with charts.style():
        page = environment.get_template("page.html").render(
            figures,
            findings=findings,
            model=findings.subject.model,
            shape=shape,
            dims=dims,
            is_small=dims == 2 and max(shape[1:]) <= pictures.SMALL_SIDE,
            aspect=pictures.aspect(shape),
            is_exact=figures["evidence"] and figures["evidence"]["method"] == VOTES,
            draws=draws,
            roc_curves=figures["evaluation"] and _roc_curves(findings, figures),
            training_curves=_training_curves(figures["training"] or []),
            sheets=[
                pictures.sheet(grid.pictures, MAX_PERTURBED_VALUES)
                for grid in (decoded.perturbations if decoded and draws else [])
            ],
            map_tables=routing and routing_maps.map_tables(routing, names),
            leaning=routing and max(routing.choices * figures["routing"]["largest"]),
            most_maps=routing_maps.MAX_SHOWN,
            most_curves=MAX_CURVES,
        )
    return _UNPRINTABLE.sub("\ufffd", page)


def _number(value: float | None, form: str = ".3f") -> str:
    return "–" if value is None else format(value, form).replace("-", "−")


def _percent(share: float | None, digits: int = 0) -> str:
    return _number(share, f".{digits}%")


def _share(share: float | None, count: int) -> str:
    return "–" if share is None else format_percent(share, count)


def _area(area: float | None, count: int) -> str:
    return _number(area, f".{2 + decimals(count)}f")


def _roc_curves(findings: Findings, figures: Figures) -> dict[str, Any]:
    """By class name. Where colours run out, those of the classes with the least area."""
    present, scores = findings.subject.present(findings.sample.scored), findings.answers.scores
    scores = findings.subject.split.task.ranking(torch.from_numpy(scores)).numpy()
    areas = [each["roc_auc"] for each in figures["evaluation"]["run"]["classes"].values()]
    known = sorted((area, label) for label, area in enumerate(areas) if area is not None)
    return {
        figures["class_names"][label]: roc_curve(scores[:, label], present[:, label])
        for label in sorted(label for _, label in known[: len(charts.CLASS_COLOURS)])
    }


def _training_curves(metrics: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, np.ndarray]]:
    """Rows of (epoch, value) for each figure and split; a user's own lines may lack any key."""
    curves: dict[str, dict[str, np.ndarray]] = {}
    for name in ("loss", "accuracy"):
        for split in ("train", "validation"):
            points = [
                (line.get("epoch", number), line.get(f"{split}_{name}"))
                for number, line in enumerate(metrics, start=1)
            ]
            if known := [p for p in points if all(isinstance(x, int | float) for x in p)]:
                curves.setdefault(name, {})[split] = np.array(known)
    return curves
