"""`train`: from settings to a finished run folder."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from torchcaps import files
from torchcaps.checkpoint import Run, layout, read_run
from torchcaps.checkpoint.digests import Digests, digests_of
from torchcaps.checkpoint.folder import locked, remove
from torchcaps.checkpoint.provenance import describe_data
from torchcaps.devices import fork_rng, host_by_default
from torchcaps.errors import TorchcapsError
from torchcaps.messages import notice
from torchcaps.settings import as_json
from torchcaps.training import resuming
from torchcaps.training.callbacks import Callback
from torchcaps.training.checkpointer import Checkpointer
from torchcaps.training.distributed import Processes, process_group
from torchcaps.training.fitting import fit
from torchcaps.training.learner import Learner
from torchcaps.training.options import TrainingOptions
from torchcaps.training.plan import Plan, check_trainable, make_plan
from torchcaps.training.request import make_request
from torchcaps.training.summary import announce
from torchcaps.training.system import checked_machine


@host_by_default()
def train(
    model: str | None = None,
    data: Any = "mnist-sample",
    *,
    out: files.PathLike,
    seed: int = 0,
    init: files.PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    callbacks: Sequence[Callback] = (),
    **keywords: Any,
) -> Run:
    """Trains a network and writes a run folder. Under torchrun, every process calls it.

    A validation split picks the weights that are kept; the test split has no say. The caller's
    random state is left as it was.

    Args:
        model: One of `torchcaps.models.list_models()`. By default that of `init`; else
            "capsule-head" with a backbone, signals or volumes; else "capsnet".
        data: Anything that `torchcaps.data.load_data` reads: a name, a path, a pair
            (images, labels), a torch `Dataset`, or a dict of splits.
        out: The run folder.
        seed: Decides the first weights, the validation split and every later draw.
        init: A run to take the weights and the preprocessing from. The new data may have other
            classes. What that run trained on is never validated on.
        resume: Whether to continue the run in `out`, if there is one.
        overwrite: Whether to replace the run in `out`, if there is one that is not resumed.
        callbacks: Each is called with an `Epoch` after that epoch's validation, in the first
            process alone. One that returns True ends the training.
        **keywords: Any of `TrainingOptions`, such as `epochs`, `recipe` or `device`, and of
            `torchcaps.data.DataOptions`, such as `dims` or `image_size`.

    Returns:
        The run, with the metrics of each epoch. `torchcaps.load(out)` gives its model.

    Raises:
        TorchcapsError: A setting, the data or the folder cannot be used, or training diverged.
        KeyboardInterrupt: After Ctrl-C, once the run has been saved for `resume`.

    Examples:
        >>> import tempfile, torch
        >>> images, labels = torch.rand(40, 1, 12, 12), torch.arange(40) % 2
        >>> images[labels == 1] *= 0.2
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     run = train("cnn", (images, labels), out=folder, epochs=8, progress=False,
        ...                 options={"stem_channels": 4})
        >>> run.class_names, len(run.metrics)
        (('0', '1'), 8)
    """
    folder, options = Path(out), TrainingOptions.of(keywords)
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise TorchcapsError(f"callbacks: expected a list of functions, received {callbacks!r}")
    request = make_request(model, data, options, folder=folder, seed=seed, init=init)
    asked = request.record()
    look = partial(resuming.run_to_resume, folder, asked, resume=resume, overwrite=overwrite)

    with process_group(options.device) as group, fork_rng(group.device), ExitStack() as stack:
        machine = checked_machine(
            group.device, options.precision, options.backend, group.world_size
        )
        # Before the data is read, which can take minutes.
        stored = group.on_rank_zero(lambda: look(None))
        loaded = stored and resuming.data_as_recorded(stored, data, options.data_options)
        fingerprint = stored.training["data"]["fingerprint"] if stored and loaded else None
        loaded = loaded or request.load_data(data, options.data_options)
        check_trainable(loaded)
        fingerprint = fingerprint or loaded.fingerprint()
        if group.on_rank_zero(lambda: fingerprint) != fingerprint:
            raise TorchcapsError(f"{loaded.source} differs from the first process's data")
        group.on_rank_zero(lambda: stack.enter_context(locked(folder)))
        previous = group.on_rank_zero(lambda: look(fingerprint))
        if previous is not None and previous.training["finished"]:
            return group.on_rank_zero(lambda: _confirm_finished(folder))

        plan = make_plan(request, loaded, options.backend, previous)
        request = replace(request, initial=None)  # Frees its weights.
        described = describe_data(
            plan.data,
            data,
            options.data_options,
            loaded=loaded,
            folder=folder,
            fingerprint=fingerprint,
            resumed=previous,
        )
        digests = digests_of(plan.data, plan.earlier)
        training = {
            "finished": False,
            "kept_epoch": None,
            "seed": request.seed,
            "init": None if init is None else os.fspath(init),
            "recipe": as_json(asdict(plan.recipe)),
            "data": asdict(described),
            "machine": machine,
            "request": asked,
        }
        _carry_out(plan, folder, previous, training, digests, group, options, callbacks)
        return group.on_rank_zero(lambda: read_run(folder))


def _carry_out(
    plan: Plan,
    folder: Path,
    previous: Run | None,
    training: dict[str, Any],
    digests: Digests,
    group: Processes,
    options: TrainingOptions,
    callbacks: Sequence[Callback],
) -> None:
    """Starts or resumes the training in a folder that is locked."""
    machine = training["machine"]
    learner = Learner(plan.model, plan.recipe, training["seed"], machine["precision"], group)
    with (
        closing(learner),
        closing(
            Checkpointer(folder, learner, options.checkpoint_seconds, previous)
        ) as checkpointer,
    ):
        state = checkpointer.begin(training, digests)
        if group.is_rank_zero:
            announce(plan, machine)
            if previous is not None and state.step:
                notice("Resuming after step %d.", state.step)
                resuming.warn_of_other_machine(previous, machine)
        fit(learner, plan, checkpointer, state, training, callbacks, options.progress)


def _confirm_finished(folder: Path) -> Run:
    layout.read_tensors(folder / layout.WEIGHTS)
    remove(folder, layout.STATE)
    notice("%s has already finished.", folder)
    return read_run(folder)
