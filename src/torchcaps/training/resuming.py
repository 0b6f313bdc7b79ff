"""Whether a folder may be trained into, and whether a command continues the run in it."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchcaps import files
from torchcaps.checkpoint import Run
from torchcaps.checkpoint.folder import holds_run, holds_staged, staging
from torchcaps.checkpoint.provenance import data_record
from torchcaps.checkpoint.record import read_record
from torchcaps.data import Data
from torchcaps.data.loading import read_data
from torchcaps.errors import TorchcapsError
from torchcaps.messages import warn
from torchcaps.settings import flattened


def run_to_resume(
    folder: Path,
    request: Mapping[str, Any],
    fingerprint: str | None,
    *,
    resume: bool,
    overwrite: bool,
) -> Run | None:
    """The run in the folder if it is to be continued; None if training starts afresh.

    With both flags, a run of the same command is continued and any other is replaced: a command
    with `overwrite` may have been stopped before or after it replaced the old run.

    Args:
        folder: The run folder, which need not exist.
        request: What was asked for. What that led to is not compared, as defaults may change.
        fingerprint: That of the data, once it is known.
        resume: Whether the run may be continued.
        overwrite: Whether the run may be replaced.
    """
    with files.writing(folder):
        if resume and holds_staged(folder):
            staged = read_record(staging(folder))
            if not _reason_to_refuse(staged, request, fingerprint):
                return staged
        if not holds_run(folder) or (overwrite and not resume):
            return None
    if not resume:
        raise TorchcapsError(
            f"{folder} already holds a run: continue it with --resume, replace it with "
            "--overwrite, or choose another --out"
        )
    run = read_record(folder)
    refusal = _reason_to_refuse(run, request, fingerprint)
    if refusal and not overwrite:
        raise TorchcapsError(f"{folder} {refusal}. --init starts a new run from its weights.")
    return None if refusal else run


def data_as_recorded(run: Run, source: Any, options: Mapping[str, Any]) -> Data | None:
    """The data with the run's own preprocessing and groups; None unless that is its data.

    Fitting anew would not do, as what is chosen by default may have changed since.
    """
    known = data_record(run)
    if known is None or (known.options is not None and known.other_preprocessing(options)):
        return None
    keywords = {"class_names": run.class_names, "preprocessing": run.preprocessing, **options}
    with suppress(TorchcapsError):  # Reading it afresh shows what is wrong.
        return known.as_trained(read_data(source, known.grouping, **keywords))
    return None


def _reason_to_refuse(run: Run, request: Mapping[str, Any], fingerprint: str | None) -> str | None:
    kinds = {"finished": bool, "request": dict, "recipe": dict, "machine": dict}
    data = data_record(run)
    if data is None or not all(isinstance(run.training.get(k), kinds[k]) for k in kinds):
        return "has no training to resume"
    if changes := describe_changes(run.training["request"], request):
        return f"resumes only with the command that started it, but {changes}"
    if fingerprint not in (None, data.fingerprint):
        return (
            f"was started on other data: these images, labels or data options are not those that "
            f"{data.source} had"
        )
    return None


def warn_of_other_machine(run: Run, machine: Mapping[str, Any]) -> None:
    if changes := describe_changes(run.training["machine"], machine):
        warn(f"the weights may differ slightly from an uninterrupted run's: {changes}")


def describe_changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    then, now = flattened(then), flattened(now)

    def shown(value: object) -> str:
        return "not given" if value is None else str(value)

    return "; ".join(
        f"{key} was {shown(then.get(key))} and is {shown(now.get(key))}"
        for key in {**then, **now}
        if then.get(key) != now.get(key)
    )
