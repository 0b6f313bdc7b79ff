"""Taking a planned training through its epochs, from its inputs or from cached features."""

import math
from collections.abc import Sequence
from typing import Any

from torchcaps.checkpoint import load, read_run
from torchcaps.checkpoint.provenance import data_record
from torchcaps.checkpoint.shipped import run_folder
from torchcaps.devices import deterministic_convolutions
from torchcaps.inference.scoring import score
from torchcaps.messages import notice
from torchcaps.models import Classifier
from torchcaps.training.batch_norm import freeze_statistics
from torchcaps.training.batches import Batches
from torchcaps.training.calibration import fit_rejection_threshold
from torchcaps.training.callbacks import Callback
from torchcaps.training.checkpointer import Checkpointer, TrainState
from torchcaps.training.features import with_features
from torchcaps.training.frozen import has_frozen_features
from torchcaps.training.learner import Learner
from torchcaps.training.loop import Loop
from torchcaps.training.plan import Plan

_PROBED = 256


@deterministic_convolutions()
def fit(
    learner: Learner,
    plan: Plan,
    checkpointer: Checkpointer,
    state: TrainState,
    training: dict[str, Any],
    callbacks: Sequence[Callback],
    progress: bool,
) -> None:
    data, recipe, processes = plan.data, plan.recipe, learner.processes
    if recipe.batch_norm == "measured" and _refines(training["init"], plan):
        notice("Batch norm keeps its statistics, as they suit these few cases.")
        freeze_statistics(learner.model)
    if has_frozen_features(plan.model):
        learner.from_features = recipe.augmentation.is_off and not plan.train.is_generated
        if learner.from_features:
            data = with_features(data, plan.model, learner.precision, processes, progress=progress)
        else:
            notice("The images change in every epoch, so their features are not cached.")
    assert data.train is not None
    batches = Batches(data.train, recipe, training["seed"], processes)
    loop = Loop(learner, data, batches, checkpointer, state, callbacks)

    def fit_threshold(model: Classifier) -> bool:
        return fit_rejection_threshold(model, data, recipe.batch_size, learner.from_features)

    def finish() -> None:
        ending = {"finished": True, "kept_epoch": loop.kept_epoch}
        checkpointer.finish(training | ending, fit_threshold)

    loop.run(progress, finish)


def _refines(init: str | None, plan: Plan) -> bool:
    """Whether a run is fine-tuned on far fewer cases than it has seen, which it mostly gets right.

    Batch norm would take their mean and spread for the usual ones, and so rescale every input.
    Cases that it gets wrong, as from another scanner, need just that.
    """
    if init is None:
        return False
    run = read_run(run_folder(init))
    record, task = data_record(run), plan.data.task
    fewer = record is not None and 2 * len(plan.train) < record.train
    if not fewer or run.class_names != tuple(plan.data.class_names):
        return False
    probe = plan.train.subset(slice(None, None, math.ceil(len(plan.train) / _PROBED)))
    right = task.correct(score(load(run), probe), probe.labels)
    cases, classes = task.pairs(probe.labels)
    recalls = [right[cases[classes == each]].float().mean().item() for each in classes.unique()]
    chance = 1 / len(run.class_names)
    return sum(recalls) > len(recalls) * (1 + chance) / 2
