"""The report's figures as plain JSON values. The page prints these same values."""

import math
from typing import Any

import numpy as np

import torchcaps
from torchcaps.analysis.alignment import chance_ratios
from torchcaps.analysis.equivariance import AXES, Equivariance
from torchcaps.analysis.inference import mean_of_known
from torchcaps.analysis.report.findings import SHOWN_MISTAKES, Findings
from torchcaps.analysis.report.subject import Subject
from torchcaps.analysis.routing import evenness

COSINE_EDGES = np.arange(-10, 11) / 10

Figures = dict[str, Any]


def figures(findings: Findings) -> Figures:
    """A section that does not apply is None, and so is a number that is not defined."""
    subject = findings.subject
    return _plain(
        {
            "torchcaps_version": torchcaps.__version__,
            "run": _run(subject),
            "compared": findings.other and _run(findings.other),
            "data": {
                "source": subject.source,
                "count": len(subject.split),
                "may_include_training_images": subject.includes_training,
            },
            "class_names": subject.run.class_names,
            "multi_label": subject.run.multi_label,
            "seed": findings.seed,
            "training": subject.run.metrics or None,
            "mistakes": _mistakes(findings),
            "reconstruction": _reconstruction(findings) or None,
            "perturbation": _perturbation(findings) or None,
            "routing": _routing(findings),
            "equivariance": _equivariance(findings),
            "robustness": _robustness(findings),
        }
    )


def _run(subject: Subject) -> Figures:
    return {
        "name": subject.name,
        "model": subject.model.name,
        "parameters": sum(parameter.numel() for parameter in subject.model.parameters()),
        "kept_epoch": subject.run.training.get("kept_epoch"),
    }


def _image(subject: Subject, row: int) -> Figures:
    present = np.flatnonzero(subject.present(np.array([row]))[0])
    labels = [subject.run.class_names[label] for label in present]
    return {"index": row, "name": subject.split.name(row), "labels": labels}


def _mistakes(findings: Findings) -> Figures:
    found, names = findings.mistakes["run"], findings.subject.run.class_names
    worst = np.stack([found.indices, found.predicted, found.true], axis=1)[:SHOWN_MISTAKES]

    def answer(side: str, index: int, label: int) -> Figures:
        if label == len(names):
            return {side: None, f"{side}_score": None}
        return {side: names[label], f"{side}_score": found.scores[index, label]}

    return {
        "count": len(found.scores),
        "wrong": len(found.indices),
        "accuracy": {key: each.accuracy for key, each in findings.mistakes.items()},
        "confusion": found.confusion,
        "most_confident": [
            _image(findings.subject, findings.sample.scored[index])
            | answer("predicted", index, predicted)
            | answer("true", index, true)
            for index, predicted, true in worst
        ],
    }


def _reconstruction(findings: Findings) -> list[Figures]:
    names = findings.subject.run.class_names
    return [
        _image(findings.subject, row)
        | {"classes": [names[label] for label in drawn.classes[0]]}
        | {"scores": drawn.scores[0], "mean_squared_error": drawn.errors[0]}
        for row, drawn in zip(findings.sample.examples, findings.reconstructions, strict=False)
    ]


def _perturbation(findings: Findings) -> list[Figures]:
    return [
        _image(findings.subject, row)
        | {"class": findings.subject.run.class_names[grid.label], "capsule": grid.capsule}
        | {"offsets": grid.offsets, "changes": grid.changes}
        for row, grid in zip(findings.sample.examples, findings.perturbations, strict=False)
    ]


def _routing(findings: Findings) -> Figures | None:
    examples, sampled = findings.example_routing, findings.sample_routing
    if examples is None or sampled is None:
        return None
    return {
        "kind": sampled.kind,
        "count": len(sampled.entropy),
        "choices": sampled.choices,
        "entropy": sampled.entropy.mean(axis=0),
        "largest": sampled.largest.mean(axis=0),
        "evenness": evenness(sampled),
        "examples": [
            _image(findings.subject, row) | {"entropy": entropy}
            for row, entropy in zip(findings.sample.examples, examples.entropy, strict=True)
        ],
        "maps": [stage[0] for stage in examples.maps],
    }


def _equivariance(findings: Findings) -> Figures | None:
    if not findings.equivariance:
        return None
    moved, names = findings.equivariance["run"], findings.subject.run.class_names
    vectors = moved.by_class(moved.vectors)
    return {
        "count": len(moved.classes),
        "families": moved.families,
        "axes": AXES[moved.families],
        "cosine_edges": COSINE_EDGES,
        "networks": {key: _network(each) for key, each in findings.equivariance.items()},
        "chance": chance_ratios(moved.vectors.shape[-1], seed=findings.seed),
        "by_class": [
            {"class": names[label], "count": (moved.classes == label).sum()}
            | {"ratios": ratios, "mean_vectors": vectors[label]}
            for label, ratios in moved.by_class(moved.ratios).items()
        ],
    }


def _network(moved: Equivariance) -> Figures:
    return {
        "size": moved.vectors.shape[-1],
        "ratios": mean_of_known(moved.ratios),
        "mean_ratio": mean_of_known(moved.ratios, axis=None),
        "unrelated_ratio": mean_of_known(moved.unrelated_ratios),
        "cosines": _cosines(moved.cosines),
        "unoriented_cosines": _cosines(moved.unoriented_cosines),
        "step_cosines": mean_of_known(moved.step_cosines),
    }


def _cosines(cosines: np.ndarray) -> Figures:
    return {
        "mean": mean_of_known(cosines),
        "positive_share": mean_of_known(np.where(np.isnan(cosines), np.nan, cosines > 0)),
        "histogram": [np.histogram(axis[~np.isnan(axis)], COSINE_EDGES)[0] for axis in cosines.T],
    }


def _robustness(findings: Findings) -> Figures:
    own = findings.robustness["run"]
    accuracy = {key: curves.accuracy for key, curves in findings.robustness.items()}
    return {"count": own.count, "amounts": own.amounts, "accuracy": accuracy}


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
