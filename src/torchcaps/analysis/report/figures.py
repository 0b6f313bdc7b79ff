"""The report's figures as plain JSON values. The page prints these same values."""

import math
from typing import Any

import numpy as np
import torch

import torchcaps
from torchcaps.analysis.alignment import chance_ratios
from torchcaps.analysis.equivariance import AXES, Equivariance
from torchcaps.analysis.inference import mean_of_known
from torchcaps.analysis.report.findings import SHOWN_MISTAKES, Findings
from torchcaps.analysis.report.subject import Subject
from torchcaps.analysis.routing import evenness
from torchcaps.inference.figures import figures as scored_figures

COSINE_EDGES = np.arange(-10, 11) / 10
_SHOWN_UNFAMILIAR = 8

Figures = dict[str, Any]


def figures(findings: Findings, positive: int | None = None) -> Figures:
    """A section that does not apply is None, and so is a number that is not defined."""
    subject, is_scored = findings.subject, findings.subject.cases.can_be_scored
    return _plain(
        {
            "torchcaps_version": torchcaps.__version__,
            "run": _run(subject),
            "compared": findings.other and _run(findings.other),
            "data": {
                "source": subject.cases.data.source,
                "count": len(subject.split),
                **subject.cases.facts,
            },
            "class_names": subject.run.class_names,
            "multi_label": subject.run.multi_label,
            "seed": findings.seed,
            "training": subject.run.metrics or None,
            "evaluation": _evaluation(findings, positive) if is_scored else None,
            "mistakes": _mistakes(findings) if is_scored else None,
            "evidence": _evidence(findings),
            "familiarity": _familiarity(findings),
            **_decoded(findings),
            "routing": _routing(findings),
            "equivariance": _equivariance(findings),
            "robustness": _robustness(findings) if is_scored else None,
        }
    )


def _run(subject: Subject) -> Figures:
    return {
        "name": subject.name,
        "model": subject.model.name,
        "parameters": sum(parameter.numel() for parameter in subject.model.parameters()),
        "kept_epoch": subject.run.training.get("kept_epoch"),
        "may_include_training_images": subject.cases.facts["may_include_training_images"],
    }


def _image(subject: Subject, row: int) -> Figures:
    present = np.flatnonzero(subject.present(np.array([row]))[0])
    labels = [subject.run.class_names[label] for label in present]
    return {"index": row, "name": subject.split.name(row), "labels": labels}


def _evaluation(findings: Findings, positive: int | None) -> Figures:
    """What `evaluate` gives for each network."""
    split, names = (
        findings.subject.split.subset(findings.sample.scored),
        findings.subject.run.class_names,
    )
    return {
        key: scored_figures(
            torch.from_numpy(each.scores), split.labels, names, split.groups, positive
        )
        for key, each in findings.mistakes.items()
    }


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


def _evidence(findings: Findings) -> Figures | None:
    if (found := findings.evidence.get("examples")) is None:
        return None
    names, rows = findings.subject.run.class_names, findings.sample.examples
    return {
        "method": found.method,
        "examples": [
            _image(findings.subject, row) | {"class": names[label], "score": score}
            for row, label, score in zip(rows, found.classes, found.scores, strict=True)
        ],
    }


def _familiarity(findings: Findings) -> Figures:
    subject, answers = findings.subject, findings.answers
    values, threshold = answers.familiarity, subject.run.familiarity_threshold
    return {
        "measure": "own" if answers.has_own_familiarity else "highest score",
        "threshold": threshold,
        "unfamiliar_count": None if threshold is None else (values < threshold).sum(),
        "least_familiar": [
            _image(subject, findings.sample.scored[index])
            | {"class": subject.run.class_names[answers.scores[index].argmax()]}
            | {"score": answers.scores[index].max(), "familiarity": values[index]}
            | {"familiar": None if threshold is None else values[index] >= threshold}
            for index in np.argsort(values, kind="stable")[:_SHOWN_UNFAMILIAR]
        ],
    }


def _decoded(findings: Findings) -> Figures:
    subject, decoded, rows = findings.subject, findings.decoded, findings.sample.examples
    if decoded is None:
        return dict.fromkeys(("decoder", "reconstruction", "perturbation"))
    names = subject.run.class_names
    return {
        "decoder": {
            "count": decoded.count,
            "mean_squared_error": decoded.error,
            "mean_picture_error": decoded.mean_picture_error,
            "beats_mean_picture": decoded.error < decoded.mean_picture_error,
        },
        "reconstruction": [
            _image(subject, row)
            | {"classes": [names[label] for label in drawn.classes[0]]}
            | {"scores": drawn.scores[0], "mean_squared_error": drawn.errors[0]}
            for row, drawn in zip(rows, decoded.examples, strict=True)
        ],
        "perturbation": [
            _image(subject, row)
            | {"class": names[grid.label], "capsule": grid.capsule}
            | {"offsets": grid.offsets, "changes": grid.changes}
            for row, grid in zip(rows, decoded.perturbations, strict=False)
        ],
    }


def _routing(findings: Findings) -> Figures | None:
    examples, sampled = findings.example_routing, findings.sample_routing
    if examples is None or sampled is None:
        return None
    return {
        "kind": sampled.kind,
        "count": len(sampled.entropy),
        "stages": sampled.stages,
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
