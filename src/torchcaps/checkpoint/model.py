"""Saving and loading a model."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchcaps import files
from torchcaps.checkpoint import layout
from torchcaps.checkpoint.digests import OF_MODELS, read_digests, write_digests
from torchcaps.checkpoint.fidelity import difference_in_outputs
from torchcaps.checkpoint.folder import holds_run, locked, remove, remove_report
from torchcaps.checkpoint.record import Run, read_record, record_text
from torchcaps.devices import choose_device
from torchcaps.errors import TorchcapsError
from torchcaps.models import Classifier, create_model
from torchcaps.models.backbone import with_current_names
from torchcaps.models.registry import model_entry
from torchcaps.nn import set_backend
from torchcaps.ops.backends import Backend


def load(
    run: files.PathLike, *, device: str | torch.device = "cpu", backend: Backend = "auto"
) -> Classifier:
    """Loads the model of a run folder, in evaluation mode.

    Args:
        run: A folder written by `torchcaps train` or `save`, or the name of weights that ship
            with the package: "ar-capsnet-small.mnist" or "efficient-capsnet.mnist".
        device: Where to put the model; "auto" takes an accelerator if there is one.
        backend: "auto", "reference", "cpu" or "triton".

    Returns:
        The model, with the run's `class_names`, `preprocess` and `multi_label`.

    Raises:
        TorchcapsError: The run is missing, damaged or of a newer format, or its weights are not
            those of its model.

    Examples:
        >>> import tempfile
        >>> from PIL import Image
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(create_model("cnn"), folder)
        ...     model = load(folder)
        >>> model(model.preprocess(Image.new("RGB", (64, 48)))[None]).scores.shape
        torch.Size([1, 10])
    """
    target, record = choose_device(device), read_record(run)
    path = record.path / layout.WEIGHTS
    if not path.exists():
        unfinished = record.training and not record.training.get("finished")
        reason = ": its training has not finished an epoch" if unfinished else ""
        raise TorchcapsError(f"{record.path} has no {layout.WEIGHTS}{reason}")
    weights, _ = layout.read_tensors(path)
    model = build(record)
    load_weights(model, weights, path)
    set_backend(model, backend)
    with suppress(TorchcapsError):  # A model answers without them.
        if digests := read_digests(record.path):
            OF_MODELS[model] = digests
    return model.to(target).eval()


def save(model: nn.Module, folder: files.PathLike, *, overwrite: bool = False) -> None:
    """Writes a model from your own training loop as a run folder.

    Set `model.class_names`, `model.preprocess` (a `torchcaps.data.Preprocessing`) and
    `model.multi_label` first, to have them travel with the weights.

    Args:
        model: From `create_model` or `load`; it may be compiled or wrapped for several devices.
        folder: Made if it does not exist.
        overwrite: Whether to replace a run that is there. Other files are never touched.

    Raises:
        TorchcapsError: The model was edited, so that what loads would compute something else.

    Examples:
        >>> import tempfile
        >>> model = create_model("cnn", num_classes=2)
        >>> model.class_names = ["cat", "dog"]
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(model, folder)
        ...     load(folder).class_names
        ['cat', 'dog']
    """
    inner, path = _unwrapped(model), Path(folder)
    text, weights = record_text(inner, {}), inner.state_dict()
    check_reloads(inner)
    holds_run(path)
    with locked(path):
        if not holds_run(path):
            files.write_text(path / layout.RECORD, text)
        elif not overwrite:
            raise TorchcapsError(f"{path} already holds a run: pass overwrite=True to replace it")
        # Both files are complete before either replaces an earlier run's.
        with files.replacing(path / layout.RECORD) as record:
            record.write_text(text, encoding="utf-8")
            layout.write_tensors(path / layout.WEIGHTS, weights, {})
        remove(path, layout.STATE, layout.METRICS, layout.DIGESTS)
        remove_report(path)
        if inner in OF_MODELS:
            write_digests(path, OF_MODELS[inner])


def check_reloads(model: Classifier) -> None:
    """Raises unless the model's name, options and weights are enough to make it again."""
    rebuilt = rebuild(model)
    if not (difference := _difference(rebuilt.state_dict(), model.state_dict())):
        rebuilt.load_state_dict(model.state_dict())
        difference = difference_in_outputs(model, rebuilt)
    if difference:
        raise TorchcapsError(
            f"this {model.name} would not load as it is: {difference}. A run holds only a model's "
            "name, options and state_dict. Give the change as an option of create_model, or make "
            "it inside a function under torchcaps.register_model."
        )


def rebuild(model: Classifier, seed: int = 0) -> Classifier:
    """The same network with fresh weights, on the CPU."""
    return _create(model.name, vars(model.config), model, model.preprocess, seed)


def build(record: Run) -> Classifier:
    """A run's model with fresh weights."""
    try:
        model_entry(record.model)
    except TorchcapsError as error:
        raise TorchcapsError(
            f"{record.path} needs a newer torchcaps or code of your own: {error}"
        ) from error
    try:
        model = _create(record.model, record.options, record, record.preprocessing, 0)
    except (TorchcapsError, TypeError, RuntimeError) as error:
        raise TorchcapsError(
            f"{record.path / layout.RECORD} is damaged or needs a newer torchcaps: {error}"
        ) from error
    model.familiarity_threshold = record.familiarity_threshold
    return model


def _create(
    name: str, options: Mapping[str, Any], like: Run | Classifier, preprocess: Any, seed: int
) -> Classifier:
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = create_model(name, **options)
    model.class_names, model.multi_label = list(like.class_names), like.multi_label
    model.preprocess = preprocess
    return model


def load_weights(model: Classifier, weights: Mapping[str, Tensor], source: Path) -> None:
    """Copies in weights of any floating type, all of them or none."""
    weights = with_current_names(model, weights)
    if difference := _difference(model.state_dict(), weights):
        raise TorchcapsError(f"{source} does not match the model in {layout.RECORD}: {difference}")
    model.load_state_dict(weights)


def _difference(expected: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> str | None:
    for name, tensor in expected.items():
        if name not in found:
            return f"{name} is missing"
        if found[name].shape != tensor.shape:
            return f"{name} has the shape {list(found[name].shape)}, not {list(tensor.shape)}"
    return next((f"{name} is not expected" for name in found if name not in expected), None)


def _unwrapped(model: nn.Module) -> Classifier:
    inner: object = model
    while not isinstance(inner, Classifier):
        inner = getattr(inner, "_orig_mod", None) or getattr(inner, "module", None)
        if inner is None:
            raise TypeError(
                f"model: expected one from create_model, received {type(model)}. "
                "A module of your own needs torchcaps.register_model."
            )
    return inner
