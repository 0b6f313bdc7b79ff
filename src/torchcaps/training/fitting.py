"""Taking a planned training through its epochs, from its inputs or from cached features."""

from collections.abc import Sequence
from typing import Any

from torchcaps.checkpoint import read_run
from torchcaps.checkpoint.provenance import data_record
from torchcaps.checkpoint.shipped import run_folder
from torchcaps.devices import deterministic_convolutions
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
    """Whether a run is fine-tuned on its own classes, with far fewer cases than it has seen.

    Batch norm would take their mean and spread for the usual ones, and so rescale every input.
    """
    if init is None:
        return False
    run = read_run(run_folder(init))
    record = data_record(run)
    fewer = record is not None and 2 * len(plan.train) < record.train
    return fewer and set(run.class_names) == set(plan.data.class_names)
