"""What a run folder says about its model and its training."""

import difflib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torchcaps
from torchcaps import files
from torchcaps.checkpoint import layout
from torchcaps.checkpoint.migration import upgraded_run
from torchcaps.checkpoint.shipped import SHIPPED, run_folder
from torchcaps.data import Preprocessing
from torchcaps.errors import TorchcapsError
from torchcaps.messages import reading
from torchcaps.models import Classifier
from torchcaps.models.config import FORMER
from torchcaps.settings import checked, prefixed


@dataclass(frozen=True, kw_only=True)
class Run:
    """A run folder without its weights.

    Attributes:
        path: The folder.
        model: The network's name.
        options: The keywords for `create_model`, with `input_shape` and `num_classes`.
        class_names: The name of each score.
        multi_label: Whether an image has any number of labels, and not exactly one.
        preprocessing: How an image becomes the model's input.
        training: The resolved `recipe`, the `seed`, the `data` and the `machine`; once training
            has ended, `finished` is true and `kept_epoch` names the epoch of the weights.
            Empty for a model that was written by `save`.
        metrics: One dictionary for each finished epoch.
        familiarity_threshold: The familiarity that 95% of the validation images reached, or None.
    """

    path: Path
    model: str
    options: dict[str, Any]
    class_names: tuple[str, ...]
    multi_label: bool
    preprocessing: Preprocessing
    training: dict[str, Any]
    metrics: tuple[dict[str, Any], ...] = ()
    familiarity_threshold: float | None = None

    def __fspath__(self) -> str:
        """Lets a run stand wherever its folder does."""
        return str(self.path)


def read_run(run: files.PathLike) -> Run:
    """Reads a run's record and the metrics of its epochs, also while it trains.

    Raises:
        TorchcapsError: The folder is no run, is damaged, or has a newer format.

    Examples:
        >>> import tempfile
        >>> from torchcaps import create_model, save
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(create_model("cnn", num_classes=2), folder)
        ...     read_run(folder).class_names
        ('0', '1')
    """
    found = read_record(run)
    return replace(found, metrics=_read_metrics(found.path / layout.METRICS))


def read_record(run: files.PathLike) -> Run:
    """A run without its metrics, which a model can do without."""
    folder = run_folder(run)
    path = folder / layout.RECORD
    if not path.is_file():
        if not folder.exists():
            close = difflib.get_close_matches(str(folder), SHIPPED, n=1, cutoff=0.7)
            hint = f": did you mean the shipped run {close[0]}?" if close else ""
            raise TorchcapsError(f"the run folder {folder} does not exist{hint}")
        reason = f"it has no {layout.RECORD}" if folder.is_dir() else "it is a file"
        raise TorchcapsError(f"{folder} is not a run folder: {reason}")
    record = layout.read_json(path)
    with reading(path), prefixed(f"{path} cannot be used"):
        record = upgraded_run(record)
        checked("task", Literal["classify"], record["task"])
        model = _entry(record, "model", dict)
        found = Run(
            path=folder,
            model=_entry(model, "name", str),
            options=_entry(model, "options", dict),
            class_names=tuple(_entry(record, "class_names", list)),
            multi_label=_entry(record, "multi_label", bool),
            preprocessing=Preprocessing.from_dict(_entry(record, "preprocessing", dict)),
            training=_entry(record, "training", dict),
            familiarity_threshold=checked(
                "familiarity_threshold", float | None, record["familiarity_threshold"]
            ),
        )
        _check_agreement(found.options, found.class_names, found.preprocessing)
    return found


def record_text(model: Classifier, training: Mapping[str, Any]) -> str:
    """The content of a model's record."""
    preprocessing = model.preprocess or Preprocessing(model.config.input_shape)
    if not isinstance(preprocessing, Preprocessing):
        raise TorchcapsError(
            "model.preprocess must be a torchcaps.data.Preprocessing or None to be saved, "
            f"not {type(preprocessing).__name__}"
        )
    options, class_names = asdict(model.config), [str(name) for name in model.class_names]
    if not options[FORMER]:
        del options[FORMER]
    _check_agreement(options, class_names, preprocessing)
    record = {
        "format_version": layout.FORMAT_VERSION,
        "torchcaps_version": torchcaps.__version__,
        "model": {"name": model.name, "options": options},
        "class_names": class_names,
        "task": "classify",
        "multi_label": bool(model.multi_label),
        "preprocessing": preprocessing.to_dict(),
        "familiarity_threshold": model.familiarity_threshold,
        "training": training,
    }
    return json.dumps(record, indent=2) + "\n"


def _check_agreement(
    options: Mapping[str, Any], names: Sequence[object], preprocessing: Preprocessing
) -> None:
    count, shape = options.get("num_classes"), options.get("input_shape")
    if not all(isinstance(name, str) for name in names) or len(set(names)) != len(names):
        raise TorchcapsError("the class names must be strings that differ from each other")
    if len(names) != count:
        raise TorchcapsError(f"there are {len(names)} class names for a model of {count} classes")
    if shape not in (preprocessing.shape, list(preprocessing.shape)):
        raise TorchcapsError(
            f"the preprocessing gives images of {preprocessing.shape}, but the model takes {shape}"
        )


def _entry(table: Mapping[str, Any], key: str, kind: type) -> Any:
    if not isinstance(table.get(key), kind):
        raise TorchcapsError(f"its {key!r} is missing or is not a {kind.__name__}")
    return table[key]


def _read_metrics(path: Path) -> tuple[dict[str, Any], ...]:
    metrics = []
    for number, line in enumerate(files.read_text(path).split("\n") if path.exists() else [], 1):
        if line.strip():
            with reading(f"line {number} of {path}"):
                metrics.append({**json.loads(line)})
    return tuple(metrics)
