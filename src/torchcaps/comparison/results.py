"""From each training's scores to the result of a comparison."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from torchcaps.checkpoint import Run
from torchcaps.comparison import metrics
from torchcaps.comparison.design import Design, Trial
from torchcaps.comparison.rows import ResolvedRow
from torchcaps.inference.figures import figures
from torchcaps.settings import as_json, flattened
from torchcaps.tasks.base import mean

_MEANS = ("top_k_accuracy", "roc_auc", "seconds", "epochs")  # Over a row's trainings.
FIGURES = ("balanced_accuracy", *_MEANS)
_GAIN = ("difference", "difference_interval", "verdict")


@dataclass
class Outcome:
    """What a row has come to so far: for each finished trial, its run and its held-out answers."""

    row: ResolvedRow
    design: Design
    metric: str
    runs: list[dict[str, Any]] = field(default_factory=list)
    answers: list[Tensor] = field(default_factory=list)
    correct: list[np.ndarray] = field(default_factory=list)
    placed: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    defaults: dict[str, Any] = field(default_factory=dict)  # Its first run's, where not today's.
    is_warm: bool = False
    parameters: int | None = None
    error: str | None = None

    def add(self, trial: Trial, run: Run, scores: Tensor) -> None:
        assert trial.data.test is not None
        task, labels = trial.data.task, trial.data.test.labels
        measured = figures(scores, labels, run.class_names, trial.data.test.groups)
        self.answers.append(task.answer(scores))
        self.correct.append(task.correct(scores, labels).numpy())
        if self.metric == "roc_auc":
            present = task.present(labels, scores.shape[1]).numpy()
            self.placed.append(metrics.placements(task.ranking(scores).numpy(), present))
        kept = run.training["kept_epoch"]
        has_one_answer = len(self.answers[-1].unique(dim=0)) == 1 < len(labels.unique(dim=0))
        flagged = any(line["collapsed"] for line in run.metrics if line["epoch"] == kept)
        self.runs.append(
            {"path": str(run.path), "seed": trial.seed, "fold": trial.fold}
            | {key: value for key, value in measured.items() if not isinstance(value, dict | list)}
            | {
                "seconds": sum(line["seconds"] for line in run.metrics),
                "epochs": len(run.metrics),
                "kept_epoch": kept,
                "collapsed": has_one_answer or flagged,
            }
        )

    def terms(self) -> dict[str, metrics.Terms]:
        """Those of each metric that gets an interval."""
        design = self.design
        hits = metrics.by_seed(design, self.correct)
        found = {"accuracy": metrics.Terms(hits, np.ones(len(design.cases)))}
        if not design.data.multi_label:
            found["balanced_accuracy"] = metrics.balanced(hits, design.cases.labels.numpy())
        if self.placed:
            found["roc_auc"] = metrics.areas(design, self.placed)
        return found


def summarise(outcomes: Sequence[Outcome], equal: Mapping[str, Any]) -> dict[str, Any]:
    """What `compare` returns."""
    design = outcomes[0].design
    groups = design.cases.groups
    result = {
        "data": design.data.source,
        "count": len(design.cases),
        "group_count": None if groups is None else len(np.unique(groups)),
        "metric": outcomes[0].metric,
        "seeds": design.seeds,
        "folds": design.folds,
        "epochs": equal.get("epochs"),
        "minutes": equal.get("minutes"),
    }
    rows = [_row(outcome, outcomes[0], design) for outcome in outcomes]
    return as_json({"rows": rows, **result, "notes": _notes(outcomes, design, result)})


def _row(outcome: Outcome, first: Outcome, design: Design) -> dict[str, Any]:
    row: dict[str, Any] = {"model": outcome.row.name}
    row |= dict.fromkeys(key + end for key in metrics.TITLES for end in ("", "_interval"))
    row |= dict.fromkeys([*_GAIN, "balanced", "collapsed", *_MEANS])
    if outcome.error is None:
        row |= {key: mean(run.get(key) for run in outcome.runs) for key in _MEANS}
        row["collapsed"] = all(run["collapsed"] for run in outcome.runs)
        terms = outcome.terms()
        for key, each in terms.items():
            row |= {key: each.mean(), f"{key}_interval": each.interval(design)}
        if outcome is not first and first.error is None:
            gains = {key: _gain(terms[key], each, design) for key, each in first.terms().items()}
            row |= gains[outcome.metric] | {"balanced": gains.get("balanced_accuracy")}
    return row | {
        "parameters": outcome.parameters,
        "error": outcome.error,
        "network": outcome.row.model,
        "recipe": str(outcome.row.recipe),
        "settings": flattened(outcome.row.settings) | outcome.row.data_options,
        "runs": outcome.runs,
    }


def _gain(own: metrics.Terms, first: metrics.Terms, design: Design) -> dict[str, Any]:
    difference, (low, high) = own.gain(first, design)
    verdict = "better" if low > 0 else "worse" if high < 0 else "no clear difference"
    return dict(zip(_GAIN, (difference, [low, high], verdict), strict=True))


def _notes(outcomes: Sequence[Outcome], design: Design, result: Mapping[str, Any]) -> list[str]:
    """How the figures came about, in sentences."""
    groups, seeds = result["group_count"], len(design.seeds)
    scored = _counted(result["count"], "held-out case") + (
        f" in {_counted(groups, 'group')}" if groups else ""
    )
    folds = f"{design.folds} folds and " if design.folds else ""
    unit = "minute" if result["minutes"] else "epoch"
    length = f", {_counted(n, unit)} each" if (n := result[f"{unit}s"]) else ""
    notes = [f"Scored on {scored}, over {folds}{_counted(seeds, 'seed')}{length}.", design.remark]
    if own := [each.row.name for each in outcomes if each.row.has_own_length]:
        notes.append(f"These rows set their own length of training: {'; '.join(own)}.")
    covered = f"The 95% intervals cover the sampling of {'groups' if groups else 'cases'}"
    if design.folds:
        notes.append(f"{covered} and the spread between folds, whose training sets overlap.")
    elif seeds > 1:
        notes.append(f"{covered} and the spread between seeds.")
    else:
        notes.append(f"{covered}, but not the chance in training: --seeds 3 adds that.")
    if len(design.trials) == 2 or seeds == 2:
        notes.append("Two say little about that spread, which widens the intervals: use three.")
    if any(run["collapsed"] for outcome in outcomes for run in outcome.runs):
        notes.append("A collapsed training answers all cases alike, so beating it shows little.")
    if design.data.multi_label:
        notes.append("A case is right only if every one of its labels is.")
    return [note for note in notes if note]


def _counted(count: float, noun: str) -> str:
    return f"{count:,.10g} {noun}" + ("" if count == 1 else "s")
