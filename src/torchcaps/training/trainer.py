"""`train`: from settings to a finished run folder."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from torchcaps import files
from torchcaps.checkpoint import Run, layout, read_run
from torchcaps.checkpoint.folder import holds_run, locked, remove
from torchcaps.checkpoint.provenance import describe_data
from torchcaps.checkpoint.record import read_record
from torchcaps.checkpoint.shipped import SHIPPED
from torchcaps.data import Data, load_data
from torchcaps.devices import fork_rng, host_by_default
from torchcaps.errors import TorchcapsError
from torchcaps.inference.precision import choose_precision
from torchcaps.messages import notice, unknown
from torchcaps.models.registry import default_model
from torchcaps.ops.backends import BACKENDS, Backend, describe_backends
from torchcaps.settings import Amount, CountOrZero, as_table, checked
from torchcaps.training import resuming
from torchcaps.training.callbacks import Callback
from torchcaps.training.checkpointer import Checkpointer
from torchcaps.training.distributed import Processes, process_group
from torchcaps.training.finetuning import InitialWeights
from torchcaps.training.fitting import fit
from torchcaps.training.learner import Learner
from torchcaps.training.plan import as_json, check_settings, check_trainable, make_plan
from torchcaps.training.recipe_files import merged, own_recipe, read_recipe
from torchcaps.training.summary import announce


@host_by_default()
def train(
    model: str | None = None,
    data: Any = "mnist-sample",
    *,
    out: files.PathLike,
    recipe: files.PathLike = "default",
    epochs: int | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    settings: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    data_options: Mapping[str, Any] | None = None,
    seed: int = 0,
    init: files.PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | torch.device = "auto",
    precision: str = "auto",
    backend: Backend = "auto",
    checkpoint_seconds: float = 60.0,
    progress: bool = True,
    patience: int | None = None,
    callbacks: Sequence[Callback] = (),
    backbone: files.PathLike | None = None,
    unfreeze: int | None = None,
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
        recipe: "default", "long", "digits", "photos", "paper" or a TOML file.
        epochs: In place of the recipe's.
        minutes: Train for this long, in place of a number of epochs.
        batch_size: In place of the recipe's; over all processes together.
        learning_rate: In place of the recipe's.
        settings: Any other keys of the recipe, such as `{"augmentation.flip": True}`.
        options: Keywords for `create_model`, such as `{"decoder": False}`.
        data_options: Keywords for `load_data`, such as `{"image_size": 64}`.
        seed: Decides the first weights, the validation split and every later draw.
        init: A run to take the weights from. The new data may have other classes.
        resume: Whether to continue the run in `out`, if there is one.
        overwrite: Whether to replace the run in `out`, if there is one that is not resumed.
        device: "auto" takes an accelerator if there is one.
        precision: "float32", "bfloat16" or "float16"; "auto" takes the fastest that is safe.
        backend: "auto", "reference", "cpu" or "triton".
        checkpoint_seconds: The longest time between checkpoints.
        progress: Whether to show progress on standard error.
        patience: Stop once this many epochs in a row have not improved on validation.
        callbacks: Each is called with an `Epoch` after that epoch's validation, in the first
            process alone. One that returns True ends the training.
        backbone: A pretrained image encoder of `transformers`, by its hub name or its folder.
        unfreeze: How many of the backbone's last blocks train too, at a lower rate.

    Returns:
        The run, with the metrics of each epoch. `torchcaps.load(out)` gives its model.

    Raises:
        TorchcapsError: A setting, the data or the folder cannot be used, or training diverged.
        KeyboardInterrupt: After Ctrl-C, once the run has been saved for `resume`.

    Examples:
        >>> import tempfile
        >>> images, labels = torch.rand(40, 1, 12, 12), torch.arange(40) % 2
        >>> images[labels == 1] *= 0.2
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     run = train("cnn", (images, labels), out=folder, epochs=8, progress=False,
        ...                 options={"stem_channels": 4})
        >>> run.class_names, len(run.metrics)
        (('0', '1'), 8)
    """
    folder = Path(out)
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise TorchcapsError(f"callbacks: expected a list of functions, received {callbacks!r}")
    seed = checked("seed", CountOrZero, seed)
    checked("checkpoint_seconds", Amount, checkpoint_seconds)
    initial = None if init is None else InitialWeights(read_record(init))
    keywords = as_table("data_options", data_options or {})
    encoder = {"backbone": backbone and os.fspath(backbone), "unfreeze": unfreeze}
    if given := {key: value for key, value in encoder.items() if value is not None}:
        options = as_table("options", options or {}) | given
    flags = {
        "epochs": epochs,
        "minutes": minutes,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "patience": patience,
    }
    overrides = merged(
        merged({}, as_table("settings", settings or {})),
        {key: value for key, value in {**flags, "options": options}.items() if value is not None},
    )
    dims = len(data.preprocessing.shape) - 1 if isinstance(data, Data) else keywords.get("dims")
    name = _model_name(model, initial, folder, situation_of(overrides.get("options", {}), dims))
    read_recipe(recipe, name, overrides)  # A mistake in it shows before the data is read.
    request = {"model": name, "recipe": own_recipe(recipe) or str(recipe), "seed": seed}
    request = as_json(request | overrides | {"init": initial and initial.fingerprint()})

    with process_group(device) as processes, fork_rng(processes.device), ExitStack() as stack:
        look = partial(resuming.run_to_resume, folder, request, resume=resume, overwrite=overwrite)
        machine = _machine(processes, precision, backend)
        # Before the data is read, which can take minutes.
        previous = processes.on_rank_zero(lambda: look(None))
        loaded = initial.load_data(data, keywords) if initial else load_data(data, **keywords)
        check_trainable(loaded)
        if previous is not None and "location" not in previous.training["data"]:
            loaded = loaded.without_groups()  # The first release knew none.
        fingerprint = loaded.fingerprint()
        if processes.on_rank_zero(lambda: fingerprint) != fingerprint:
            raise TorchcapsError(f"{loaded.source} differs from the first process's data")
        processes.on_rank_zero(lambda: stack.enter_context(locked(folder)))
        previous = processes.on_rank_zero(lambda: look(fingerprint))
        if previous is not None and previous.training.get("finished"):
            processes.on_rank_zero(lambda: _confirm_finished(folder))
            return processes.on_rank_zero(lambda: read_run(folder))

        inherited = initial.options(loaded) if initial else None
        asked = read_recipe(recipe, name, overrides, inherited).options
        situation = situation_of(asked, len(loaded.preprocessing.shape) - 1)
        chosen = read_recipe(recipe, name, overrides, inherited, situation)
        plan = make_plan(
            name, loaded, chosen, seed=seed, backend=backend, initial=initial, previous=previous
        )
        initial_path, initial = initial.run.path if initial else None, None  # Frees its weights.
        learner = Learner(plan.model, plan.recipe, seed, machine["precision"], processes)
        stack.callback(learner.close)
        staged = (
            previous.path != folder
            if previous
            else processes.on_rank_zero(lambda: holds_run(folder))
        )
        checkpointer = Checkpointer(folder, learner, checkpoint_seconds, staged=staged)
        stack.callback(checkpointer.close)
        described, digests = describe_data(
            plan.data, data, keywords, folder=folder, fingerprint=fingerprint
        )
        training = {
            "finished": False,
            "kept_epoch": None,
            "seed": seed,
            "init": None if init is None else os.fspath(init),
            "recipe": as_json(asdict(plan.recipe)),
            "data": described,
            "machine": machine,
            "request": request,
        }
        if previous is None:
            check_settings(overrides, plan, loaded)
            checkpointer.begin(training)
        checkpointer.save_digests(digests, initial_path)
        if processes.is_rank_zero:
            announce(plan, machine)
        state = checkpointer.restore()
        if previous is not None and state.step and processes.is_rank_zero:
            notice("Resuming after step %d.", state.step)
            resuming.warn_of_other_machine(previous, machine)
        fit(learner, plan, checkpointer, state, training, callbacks, progress)
        return processes.on_rank_zero(lambda: read_run(folder))


def situation_of(options: Mapping[str, Any], dims: int | None) -> str | None:
    """What sets a training apart from one on images from scratch, for its defaults."""
    return "backbone" if options.get("backbone") else {1: "signals", 3: "volumes"}.get(dims or 2)


def _model_name(
    model: str | None, initial: InitialWeights | None, folder: Path, situation: str | None
) -> str:
    if not isinstance(model, str | None):
        raise TorchcapsError(
            f"model: expected a name such as 'capsnet', received a {type(model).__name__}. A "
            "module of your own gets one from torchcaps.register_model. To start from a model's "
            "weights, `save` it and pass the folder as `init`."
        )
    if model in SHIPPED:
        raise TorchcapsError(f"{model} names trained weights: start from them with --init {model}")
    if initial is None:
        return default_model(situation) if model is None else model
    if model not in (None, initial.run.model):
        raise TorchcapsError(f"{initial.run.path} holds a {initial.run.model}, not a {model}")
    if folder.resolve() == initial.run.path.resolve():
        raise TorchcapsError(f"{folder} is the run to start from: choose another --out")
    return initial.run.model


def _machine(processes: Processes, precision: str, backend: str) -> dict[str, Any]:
    """What the last bits of the weights depend on."""
    check_backend(backend, processes.device)
    return {
        "device": processes.device.type,
        "precision": choose_precision(precision, processes.device),
        "backend": backend,
        "threads": torch.get_num_threads(),
        "world_size": processes.world_size,
        "torch": str(torch.__version__),
    }


def check_backend(backend: str, device: torch.device) -> None:
    if backend not in BACKENDS:
        raise unknown("back end", backend, BACKENDS)
    if backend not in ("auto", "reference"):
        if not (state := describe_backends()[backend])["available"]:
            raise TorchcapsError(f"the {backend} back end is not available: {state['reason']}")
        if backend == "cpu" and device.type != "cpu":
            raise TorchcapsError(f"the cpu back end cannot run on {device}: add --device cpu")


def _confirm_finished(folder: Path) -> None:
    layout.read_tensors(folder / layout.WEIGHTS)
    remove(folder, layout.STATE)
    notice("%s has already finished.", folder)
