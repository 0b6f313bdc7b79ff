"""Filling the page's templates."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from torchcaps.analysis.report import charts, pictures, routing_maps
from torchcaps.analysis.report.figures import Figures
from torchcaps.analysis.report.findings import MAX_PERTURBED_VALUES, Findings
from torchcaps.models.ar_capsnet import AttentionClassifier

_MODEL_TITLES = {
    "capsnet": "CapsNet",
    "ar-capsnet": "AR CapsNet",
    "ar-capsnet-small": "small AR CapsNet",
    "cnn": "CNN",
}
_MAX_CONFUSED_PAIRS = 8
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
    environment.filters.update(number=_number, percent=_percent, model_title=_model_title)
    split, routing = findings.subject.split, findings.example_routing
    environment.globals.update(
        zip=zip,
        charts=charts,
        pictures=pictures,
        input_picture=lambda row: pictures.picture(split.images([row])[0].numpy()),
    )
    channels, height, width = findings.subject.model.config.input_shape
    confusion, names = findings.mistakes["run"].confusion, figures["class_names"]
    with charts.style():
        page = environment.get_template("page.html").render(
            figures,
            findings=findings,
            ends_in_tanh=isinstance(findings.subject.model, AttentionClassifier),
            shape=(channels, height, width),
            picture_width=min(2, math.sqrt(width / height)),
            training_curves=_training_curves(figures["training"] or []),
            confused_pairs=_confused_pairs(confusion),
            sheets=[
                pictures.sheet(grid.pictures, MAX_PERTURBED_VALUES)
                for grid in findings.perturbations
            ],
            map_tables=routing and routing_maps.map_tables(routing, names),
            most_maps=routing_maps.MAX_SHOWN,
        )
    return _UNPRINTABLE.sub("\ufffd", page)


def _number(value: float | None, form: str = ".3f") -> str:
    return "–" if value is None else format(value, form).replace("-", "−")


def _percent(share: float | None, digits: int = 0) -> str:
    return _number(share, f".{digits}%")


def _model_title(name: str) -> str:
    return _MODEL_TITLES.get(name, name)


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


def _confused_pairs(confusion: np.ndarray) -> list[tuple[int, int, int]]:
    """The commonest (true, predicted, count) off the diagonal."""
    wrong = confusion - np.diag(confusion.diagonal())
    commonest = np.argsort(-wrong, axis=None, kind="stable")[:_MAX_CONFUSED_PAIRS]
    pairs = (divmod(int(cell), len(wrong)) for cell in commonest)
    return [(true, given, int(wrong[true, given])) for true, given in pairs if wrong[true, given]]
