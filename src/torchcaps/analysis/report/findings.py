"""Running every analysis that applies to a run."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from torchcaps.analysis import equivariance, robustness
from torchcaps.analysis.equivariance import Equivariance, measure_equivariance
from torchcaps.analysis.inference import Progress
from torchcaps.analysis.mistakes import Mistakes, mistakes_in
from torchcaps.analysis.perturbation import Perturbation, perturb
from torchcaps.analysis.reconstruction import Reconstruction, reconstruct
from torchcaps.analysis.report.sampling import Sample, choose
from torchcaps.analysis.report.subject import Subject
from torchcaps.analysis.robustness import Robustness, measure_robustness
from torchcaps.analysis.routing import Routing, trace_routing
from torchcaps.progress import ProgressBar

SHOWN_MISTAKES = 12
MAX_PERTURBED_VALUES = 2_800_000  # Ten of AR CapsNet's MNIST grids.


@dataclass(frozen=True, kw_only=True)
class Findings:
    """The results behind a report. Dictionaries have the keys "run", "untrained" and "compared"."""

    subject: Subject
    other: Subject | None
    sample: Sample
    seed: int
    mistakes: dict[str, Mistakes]
    mistakes_decoded: Reconstruction | None  # From the predicted class, then the true one.
    reconstructions: list[Reconstruction]
    perturbations: list[Perturbation]
    example_routing: Routing | None
    sample_routing: Routing | None
    equivariance: dict[str, Equivariance]
    robustness: dict[str, Robustness]


def gather(
    subject: Subject,
    other: Subject | None,
    *,
    samples: int,
    image: int | None,
    seed: int,
    progress: bool,
) -> Findings:
    """Samples the images and analyses them."""
    sample = choose(subject.split.labels.numpy(), samples=samples, image=image, seed=seed)
    runs = {"run": subject} | ({"compared": other} if other else {})
    passes = len(runs) * (
        len(sample.scored) + len(sample.distorted) * robustness.passes(subject.model)
    )
    passes += (len(runs) + 1) * len(sample.moved) * equivariance.PASSES
    model, split = subject.model, subject.split
    with ProgressBar("Analysing", passes, shown=progress) as bar:
        advance, present = bar.advance, subject.present(sample.scored)
        mistakes = {
            key: mistakes_in(
                run.scores(sample.scored, advance), present, multi_label=run.run.multi_label
            )
            for key, run in runs.items()
        }
        moved = _equivariance(runs, sample, seed, advance)
        rows = sample.distorted
        curves = {
            key: measure_robustness(
                run.model, run.split.images(rows), run.own_labels(rows), seed=seed, progress=advance
            )
            for key, run in runs.items()
        }
        routes, decodes = model.capsule_size is not None, model.decoder is not None
        return Findings(
            subject=subject,
            other=other,
            sample=sample,
            seed=seed,
            mistakes=mistakes,
            mistakes_decoded=_decode_mistakes(subject, sample, mistakes["run"]),
            reconstructions=_decode_examples(subject, sample) if decodes else [],
            perturbations=_perturb_examples(subject, sample) if decodes else [],
            example_routing=trace_routing(model, split.images(sample.examples)) if routes else None,
            sample_routing=trace_routing(model, split.images(sample.routed)) if routes else None,
            equivariance=moved,
            robustness=curves,
        )


def _equivariance(
    runs: dict[str, Subject], sample: Sample, seed: int, advance: Progress
) -> dict[str, Equivariance]:
    if len(sample.moved) == 0:  # No image has a label.
        return {}
    main = runs["run"]
    fresh = replace(main, model=equivariance.untrained(main.model, seed=seed))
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
        for key, run in (runs | {"untrained": fresh}).items()
    }


def _decode_mistakes(subject: Subject, sample: Sample, found: Mistakes) -> Reconstruction | None:
    if subject.model.decoder is None or len(found.indices) == 0:
        return None
    images = subject.split.images(sample.scored[found.indices[:SHOWN_MISTAKES]])
    classes = np.stack([found.predicted, found.true], axis=1)[:SHOWN_MISTAKES]
    classes[classes == len(subject.columns)] = 0  # "Nothing" has no capsule; the page skips it.
    return reconstruct(subject.model, images, torch.from_numpy(classes))


def _decode_examples(subject: Subject, sample: Sample) -> list[Reconstruction]:
    """Each example from its longest capsule, or from the two longest if it has several labels."""
    rows = sample.examples
    longest = torch.from_numpy(np.argsort(-subject.scores(rows, None), axis=1, kind="stable"))
    counts = subject.present(rows).sum(axis=1).clip(1, 2)
    return [
        reconstruct(subject.model, subject.split.images([row]), classes[None, :count])
        for row, classes, count in zip(rows, longest, counts, strict=True)
    ]


def _perturb_examples(subject: Subject, sample: Sample) -> list[Perturbation]:
    """As many examples as the page has room for, and at least one."""
    grids: list[Perturbation] = []
    for row, label in zip(sample.examples, sample.example_classes.tolist(), strict=True):
        image = subject.split.images([row])[0]
        grids.append(perturb(subject.model, image, label if label >= 0 else None))
        if (len(grids) + 1) * math.prod(grids[0].pictures.shape) > MAX_PERTURBED_VALUES:
            break
    return grids
