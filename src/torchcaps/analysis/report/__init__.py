"""Every analysis of a run, as figures for scripts and as one self-contained page."""

import os
from pathlib import Path
from typing import Any

import torch

from torchcaps import files
from torchcaps.analysis.report.figures import figures
from torchcaps.analysis.report.findings import gather
from torchcaps.analysis.report.subject import open_compared, open_subject
from torchcaps.data_options import ReadingOptions
from torchcaps.devices import host_by_default
from torchcaps.errors import TorchcapsError
from torchcaps.inference.evaluation import positive_index


@host_by_default()
def make_report(
    run: str | os.PathLike[str],
    data: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    compare: str | os.PathLike[str] | None = None,
    samples: int | None = None,
    image: int | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    positive_class: str | None = None,
    progress: bool = True,
    **reading: Any,
) -> dict[str, Any]:
    """Analyses a run on the test split of `data`, or on all of it if it has none.

    Args:
        run: A run folder.
        data: Anything that `torchcaps.data.load_data` reads. By default the run's own.
        out: The HTML file to write, if any.
        compare: Another run with the same classes, shown beside this one.
        samples: The images on which robustness is measured; equivariance takes half as many.
            By default 240, or fewer for a costly network.
        image: The index of an image to show first among the examples.
        seed: Decides which images are sampled, and the controls.
        device: Where to run the models; "auto" takes an accelerator if there is one.
        positive_class: As for `evaluate`.
        progress: Whether to show a progress bar on standard error.
        **reading: As for `evaluate`.

    Returns:
        The page's figures as plain JSON values; docs/reports.md lists them.

    Examples:
        >>> import tempfile
        >>> from torchcaps import create_model
        >>> from torchcaps.checkpoint import save
        >>> with tempfile.TemporaryDirectory() as run:
        ...     save(create_model("cnn", stem_channels=2), run)
        ...     found = make_report(run, "mnist-sample", samples=4)
        >>> found["mistakes"]["count"], found["routing"]
        (1000, None)
    """
    if samples is not None and samples < 1:
        raise TorchcapsError(f"samples must be at least 1, not {samples}")
    if not 0 <= seed < 2**63:
        raise TorchcapsError(f"the seed must be from 0 to 2**63 - 1, not {seed}")
    page = None if out is None else _checked_destination(Path(out))
    options = ReadingOptions.of(reading).given()
    subject = open_subject(run, data, options, device)
    positive = (
        None if positive_class is None else positive_index(subject.model, str(positive_class))
    )
    other = None if compare is None else open_compared(compare, subject, device)
    if image is not None and not 0 <= image < len(subject.split):
        raise TorchcapsError(f"image must be from 0 to {len(subject.split) - 1}, not {image}")
    findings = gather(subject, other, samples=samples, image=image, seed=seed, progress=progress)
    found = figures(findings, positive)
    if page is not None:
        # Importing matplotlib takes a while, and only the page needs it.
        from torchcaps.analysis.report.page import render

        with files.writing(page):
            page.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(page, render(findings, found))
    return found


def _checked_destination(path: Path) -> Path:
    """Refuses before the work is done, and never lets a slip replace weights or data."""
    with files.writing(path):
        if path.is_dir():
            raise TorchcapsError(f"{path} is a folder: name a file, such as {path / 'report.html'}")
        if path.suffix.lower() not in (".html", ".htm"):
            raise TorchcapsError(f"the report is an HTML page, so {path} must end in .html")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise TorchcapsError(f"cannot write {path}: {folder} is not a writable folder")
    return path
