"""From each training's scores to the result of a comparison."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from torchcaps.checkpoint import Run
from torchcaps.comparison.design import Design, Trial
from torchcaps.comparison.intervals import interval
from torchcaps.comparison.rows import ResolvedRow
from torchcaps.inference.figures import figures
from torchcaps.inference.statistics import accuracy_interval, difference_interval
from torchcaps.settings import as_json, flattened
from torchcaps.tasks.base import mean

# Means over a row's trainings.
FIGURES = ("balanced_accuracy", "top_k_accuracy", "roc_auc", "seconds", "epochs")


@dataclass
class Outcome:
    """What a row has come to so far: for each finished trial, its run and its held-out answers."""

    row: ResolvedRow
    design: Design
    runs: list[dict[str, Any]] = field(default_factory=list)
    answers: list[Tensor] = field(default_factory=list)
    correct: list[np.ndarray] = field(default_factory=list)
    parameters: int | None = None
    error: str | None = None

    def add(self, trial: Trial, run: Run, scores: Tensor) -> None:
        assert trial.data.test is not None
        task, labels = trial.data.task, trial.data.test.labels
        measured = figures(scores, labels, run.class_names, trial.data.test.groups)
        self.answers.append(task.answer(scores))
        self.correct.append(task.correct(scores, labels).numpy())
        self.runs.append(
            {"path": str(run.path), "seed": trial.seed, "fold": trial.fold}
            | {key: value for key, value in measured.items() if not isinstance(value, dict | list)}
            | {
                "seconds": sum(line["seconds"] for line in run.metrics),
                "epochs": len(run.metrics),
                "kept_epoch": run.training["kept_epoch"],
            }
        )

    def hits(self) -> np.ndarray:
        """[seeds, cases]: 1 where the answer was right."""
        design = self.design
        hits = np.zeros((len(design.seeds), len(design.cases)))
        for trial, correct in zip(design.trials, self.correct, strict=True):
            hits[design.seeds.index(trial.seed), trial.rows] = correct
        return hits


def summarise(outcomes: Sequence[Outcome], equal: Mapping[str, Any]) -> dict[str, Any]:
    """What `compare` returns."""
    design = outcomes[0].design
    groups = design.cases.groups
    result = {
        "data": design.data.source,
        "count": len(design.cases),
        "group_count": None if groups is None else len(np.unique(groups)),
        "seeds": design.seeds,
        "folds": design.folds,
        "epochs": equal.get("epochs"),
        "minutes": equal.get("minutes"),
    }
    rows = [_row(outcome, outcomes[0], design) for outcome in outcomes]
    return as_json({"rows": rows, **result, "notes": _notes(outcomes, design, result)})


def _row(outcome: Outcome, first: Outcome, design: Design) -> dict[str, Any]:
    row: dict[str, Any] = {"model": outcome.row.name}
    row |= dict.fromkeys(["accuracy", "accuracy_interval", "difference", "difference_interval"])
    row |= dict.fromkeys(["verdict", *FIGURES])
    if outcome.error is None:
        hits = outcome.hits()
        row["accuracy"] = hits.mean()
        row["accuracy_interval"] = interval(hits, design, accuracy_interval, 0.0)
        row |= {key: mean(run.get(key) for run in outcome.runs) for key in FIGURES}
        if outcome is not first and first.error is None:
            gains = hits - first.hits()
            low, high = row["difference_interval"] = interval(
                gains, design, difference_interval, -1.0
            )
            row["difference"] = gains.mean()
            row["verdict"] = "better" if low > 0 else "worse" if high < 0 else "no clear difference"
    return row | {
        "parameters": outcome.parameters,
        "error": outcome.error,
        "network": outcome.row.model,
        "recipe": str(outcome.row.recipe),
        "settings": flattened(outcome.row.settings) | outcome.row.data_options,
        "runs": outcome.runs,
    }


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
    if design.data.multi_label:
        notes.append("A case is right only if every one of its labels is.")
    return [note for note in notes if note]


def _counted(count: float, noun: str) -> str:
    return f"{count:,.10g} {noun}" + ("" if count == 1 else "s")
