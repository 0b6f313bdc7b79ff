"""Every analysis of a run, as figures for scripts and as one self-contained page."""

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
from torchcaps.inference.figures import positive_index
from torchcaps.inference.unseen import SplitName, caution


@host_by_default()
def make_report(
    run: files.PathLike,
    data: Any = None,
    *,
    split: SplitName | None = None,
    out: files.PathLike | None = None,
    compare: files.PathLike | None = None,
    samples: int | None = None,
    image: int | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    positive_class: str | None = None,
    progress: bool = True,
    **reading: Any,
) -> dict[str, Any]:
    """Analyses a run on the cases that `evaluate` scores.

    If the weights have seen every case, the report shows no scores.

    Args:
        run: A run folder.
        data: Anything that `torchcaps.data.load_data` reads. By default the run's own.
        split: As for `evaluate`.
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
    if (page := None if out is None else Path(out)) is not None:
        files.check_output(page, "an .html file", _is_html)
        if not _is_html(page):
            raise TorchcapsError(f"the report is an HTML page, so {page} must end in .html")
    options = ReadingOptions.of(reading).given()
    subject = open_subject(run, data, options, split, device)
    positive = (
        None if positive_class is None else positive_index(subject.model, str(positive_class))
    )
    other = None
    if compare is not None:
        subject, other = open_compared(compare, subject, split, device)
    subject.cases.announce()
    if not subject.cases.can_be_scored:
        caution("The report shows no scores: %s", subject.cases.why_none())
    if image is not None and not 0 <= image < len(subject.split):
        raise TorchcapsError(f"image must be from 0 to {len(subject.split) - 1}, not {image}")
    findings = gather(subject, other, samples=samples, image=image, seed=seed, progress=progress)
    found = figures(findings, positive)
    if page is not None:
        # Importing matplotlib takes a while, and only the page needs it.
        from torchcaps.analysis.report.page import render

        with files.output(page) as temporary:
            temporary.write_text(render(findings, found), encoding="utf-8")
    return found


def _is_html(path: Path) -> bool:
    return path.suffix.lower() in (".html", ".htm")
