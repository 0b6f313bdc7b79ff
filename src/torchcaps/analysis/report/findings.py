"""Running every analysis that applies to a run."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from torchcaps.analysis import equivariance, robustness
from torchcaps.analysis.attribution import Evidence, NoEvidenceError, trace_evidence
from torchcaps.analysis.equivariance import Equivariance, measure_equivariance
from torchcaps.analysis.inference import Progress, batches
from torchcaps.analysis.mistakes import Mistakes, mistakes_in
from torchcaps.analysis.perturbation import Perturbation, perturb
from torchcaps.analysis.reconstruction import Reconstruction, mean_picture_error, reconstruct
from torchcaps.analysis.report.budget import Budget, plan
from torchcaps.analysis.report.sampling import Sample, choose
from torchcaps.analysis.report.subject import Answers, Subject
from torchcaps.analysis.robustness import Robustness, measure_robustness
from torchcaps.analysis.routing import Routing, routing_if_any
from torchcaps.models.loss import shrink
from torchcaps.progress import ProgressBar

SHOWN_MISTAKES = 12
MAX_PERTURBED_VALUES = 2_800_000  # Ten of AR CapsNet's MNIST grids.


@dataclass(frozen=True, kw_only=True)
class Decoded:
    """What the decoder draws, and its mean squared error beside the class's mean picture's."""

    count: int
    error: float
    mean_picture_error: float  # NaN for a single image.
    examples: list[Reconstruction]
    perturbations: list[Perturbation]
    mistakes: Reconstruction | None  # From the predicted class, then the true one.


@dataclass(frozen=True, kw_only=True)
class Findings:
    """The results behind a report. Dictionaries have the keys "run", "untrained" and "compared"."""

    subject: Subject
    other: Subject | None
    budget: Budget
    sample: Sample
    seed: int
    answers: Answers
    mistakes: dict[str, Mistakes]
    evidence: dict[str, Evidence]  # Of the "examples", and the mistakes' "predicted" and "true".
    decoded: Decoded | None
    example_routing: Routing | None
    sample_routing: Routing | None
    equivariance: dict[str, Equivariance]
    robustness: dict[str, Robustness]


def gather(
    subject: Subject,
    other: Subject | None,
    *,
    samples: int | None,
    image: int | None,
    seed: int,
    progress: bool,
) -> Findings:
    """Samples the images and analyses them."""
    model, split = subject.model, subject.split
    runs = {"run": subject} | ({"compared": other} if other else {})
    budget = plan([run.model for run in runs.values()], samples)
    sample = choose(split.labels, split.task, budget, image=image, seed=seed)
    followed = _followed(runs, seed) if len(sample.moved) else {}
    is_scored = subject.cases.can_be_scored
    passes = len(sample.distorted) * robustness.passes(budget.amounts) if is_scored else 0
    passes += len(sample.scored)
    passes = len(runs) * passes + len(followed) * len(sample.moved) * equivariance.PASSES
    with ProgressBar("Analysing", passes, shown=progress, unit="passes") as bar:
        advance, present, rows = bar.advance, subject.present(sample.scored), sample.distorted
        answers = {key: run.answers(sample.scored, advance) for key, run in runs.items()}
        mistakes = {
            key: mistakes_in(each.scores, present, split.task) for key, each in answers.items()
        }
        routing = routing_if_any(model, split.images(sample.examples))
        return Findings(
            subject=subject,
            other=other,
            budget=budget,
            sample=sample,
            seed=seed,
            answers=answers["run"],
            mistakes=mistakes,
            evidence=_evidence(subject, sample, mistakes["run"]),
            decoded=None if model.decoder is None else _decode(subject, sample, mistakes["run"]),
            example_routing=routing,
            sample_routing=routing and routing_if_any(model, split.images(sample.routed)),
            equivariance=_equivariance(followed, sample, seed, advance),
            robustness={
                key: measure_robustness(
                    run.model,
                    run.split.images(rows),
                    run.split.labels[rows],
                    amounts=budget.amounts,
                    seed=seed,
                    progress=advance,
                )
                for key, run in runs.items()
                if is_scored
            },
        )


def _followed(runs: dict[str, Subject], seed: int) -> dict[str, Subject]:
    """The networks whose equivariance is measured: logits alone say nothing of it."""
    main = runs["run"]
    if main.model.features is None:
        return {}
    fresh = replace(main, model=equivariance.untrained(main.model, seed=seed))
    return {key: run for key, run in runs.items() if run.model.features} | {"untrained": fresh}


def _equivariance(
    runs: dict[str, Subject], sample: Sample, seed: int, advance: Progress
) -> dict[str, Equivariance]:
    size = next(filter(None, (run.model.capsule_size for run in runs.values())), None)
    return {
        key: measure_equivariance(
            run.model,
            run.split.images(sample.moved),
            torch.from_numpy(run.columns[sample.moved_classes]),
            size=size,
            seed=seed,
            progress=advance,
        )
        for key, run in runs.items()
    }


def _worst(subject: Subject, sample: Sample, found: Mistakes) -> tuple[torch.Tensor, torch.Tensor]:
    """The shown mistakes' images, and their predicted and true classes [K, 2]."""
    images = subject.split.images(sample.scored[found.indices[:SHOWN_MISTAKES]])
    classes = np.stack([found.predicted, found.true], axis=1)[:SHOWN_MISTAKES]
    classes[classes == len(subject.columns)] = 0  # "Nothing" is no class; the page skips it.
    return images, torch.from_numpy(classes)


def _evidence(subject: Subject, sample: Sample, mistakes: Mistakes) -> dict[str, Evidence]:
    try:
        found = {"examples": trace_evidence(subject.model, subject.split.images(sample.examples))}
    except NoEvidenceError:
        return {}
    if len(mistakes.indices):
        images, classes = _worst(subject, sample, mistakes)
        for side, chosen in zip(("predicted", "true"), classes.T, strict=True):
            found[side] = trace_evidence(subject.model, images, chosen)
    return found


def _decode(subject: Subject, sample: Sample, mistakes: Mistakes) -> Decoded:
    model, rows = subject.model, sample.decoded
    scores = mistakes.scores[np.searchsorted(sample.scored, rows)]
    classes, errors, targets, groups = _drawn_classes(subject, rows, scores), [], [], []
    for count in sorted({len(each) for each in classes}):
        alike = [place for place, each in enumerate(classes) if len(each) == count]
        for part in batches(model, len(alike)):
            images = subject.split.images(rows[alike[part]])
            chosen = np.stack([classes[place] for place in alike[part]])
            drawn = reconstruct(model, images, torch.from_numpy(chosen))
            errors.append(drawn.errors)
            targets.append(shrink(images, drawn.pictures.shape[3:]).numpy())
            groups += [str(sorted(each)) for each in chosen.tolist()]
    examples = sample.examples
    classes = _drawn_classes(subject, examples, subject.answers(examples).scores)
    worst = _worst(subject, sample, mistakes) if len(mistakes.indices) else None
    return Decoded(
        count=len(rows),
        error=float(np.concatenate(errors).mean()),
        mean_picture_error=mean_picture_error(np.concatenate(targets), groups),
        examples=[
            reconstruct(model, subject.split.images([row]), torch.from_numpy(chosen[None]))
            for row, chosen in zip(examples, classes, strict=True)
        ],
        perturbations=_perturb_examples(subject, sample),
        mistakes=reconstruct(model, *worst) if worst else None,
    )


def _drawn_classes(subject: Subject, rows: np.ndarray, scores: np.ndarray) -> list[np.ndarray]:
    """Each image's longest capsule, or the two longest if it has several labels."""
    longest = np.argsort(-scores, axis=1, kind="stable")
    counts = subject.present(rows).sum(axis=1).clip(1, 2)
    return [classes[:count] for classes, count in zip(longest, counts, strict=True)]


def _perturb_examples(subject: Subject, sample: Sample) -> list[Perturbation]:
    """As many examples as the page has room for, and at least one."""
    grids: list[Perturbation] = []
    for row, label in zip(sample.examples, sample.example_classes.tolist(), strict=True):
        image = subject.split.images([row])[0]
        grids.append(perturb(subject.model, image, label if label >= 0 else None))
        if (len(grids) + 1) * math.prod(grids[0].pictures.shape) > MAX_PERTURBED_VALUES:
            break
    return grids
