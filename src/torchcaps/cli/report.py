"""`torchcaps report`."""

from json import dumps
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from torchcaps.cli.terminal import is_later_process, show


def report(
    run: Path,
    /,
    *,
    data: str | None = None,
    out: Path | None = None,
    compare: Path | None = None,
    json: bool = False,
    samples: int = 240,
    image: int | None = None,
    seed: int = 0,
    device: str = "auto",
    label_column: str | None = None,
    channels_last: Annotated[bool | None, Parameter(negative="--channels-first")] = None,
) -> None:
    """Show what a run learned, in one HTML page that needs no server.

    Args:
        run: A run folder, or ar-capsnet-small.mnist.
        data: A file, a folder or a built-in name. By default what the run was trained on.
        out: The page to write. By default RUN/report.html (RUN.html for shipped weights), or none
            with --json.
        compare: Another run with the same classes, such as a CNN, to show beside this one.
        json: Print the figures as JSON.
        samples: The images on which robustness is measured; equivariance takes half as many.
        image: The index of an image to show first.
        seed: Decides which images are sampled, and the controls.
        device: cpu, cuda and so on; auto takes an accelerator if there is one.
        label_column: The heading of a table's labels, if it is not an obvious one.
        channels_last: The layout of arrays whose shape leaves it open.
    """
    if is_later_process():
        return
    from torchcaps.analysis import make_report
    from torchcaps.checkpoint.shipped import is_shipped

    usual = Path(f"{run}.html") if is_shipped(run) else run / "report.html"
    page = usual if out is None and not json else out
    figures = make_report(
        run,
        data,
        out=page,
        compare=compare,
        samples=samples,
        image=image,
        seed=seed,
        device=device,
        label_column=label_column,
        channels_last=channels_last,
        progress=True,
    )
    if json:
        print(dumps(figures))
    else:
        show(f"Wrote {page}")
