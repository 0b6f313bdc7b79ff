"""`torchcaps report`."""

from json import dumps
from pathlib import Path
from typing import Literal

from torchcaps.cli import flags
from torchcaps.cli.terminal import is_later_process, show


def report(
    run: Path,
    /,
    *,
    data: str | None = None,
    split: Literal["train", "validation", "test", "all"] | None = None,
    out: Path | None = None,
    compare: Path | None = None,
    json: bool = False,
    samples: int | None = None,
    image: int | None = None,
    seed: int = 0,
    device: str = "auto",
    positive_class: str | None = None,
    reading: flags.ReadingFlags = flags.READING,
) -> None:
    """Show what a run learned, in one HTML page that needs no server.

    The flags for reading data are by default the run's.

    Args:
        run: A run folder, or shipped weights such as ar-capsnet-small.mnist.
        data: A file, a folder or a built-in name. By default what the run was trained on.
        split: Which cases to take. Only train and all score what the weights were trained on.
        out: The page to write. By default RUN/report.html (RUN.html for shipped weights), or none
            with --json.
        compare: Another run with the same classes, such as a CNN, to show beside this one.
        json: Print the figures as JSON.
        samples: The images on which robustness is measured; equivariance takes half as many.
            By default 240, or fewer for a costly network.
        image: The index of an image to show first.
        seed: Decides which images are sampled, and the controls.
        device: cpu, cuda and so on; auto takes an accelerator if there is one.
        positive_class: Of two classes, the one whose recall is the sensitivity.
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
        split=split,
        out=page,
        compare=compare,
        samples=samples,
        image=image,
        seed=seed,
        device=device,
        positive_class=positive_class,
        progress=True,
        **reading.given(),
    )
    if json:
        print(dumps(figures))
    else:
        show(f"Wrote {page}")
