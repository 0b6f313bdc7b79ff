"""`torchcaps predict`."""

import io
import sys
from collections.abc import Mapping
from json import dumps
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from torchcaps.cli.terminal import show, tell
from torchcaps.errors import TorchcapsError

_SCORES_SHOWN = 3


def predict(
    run: Path,
    /,
    *images: Annotated[Path, Parameter(required=True)],
    json: bool = False,
    csv: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    capsules: bool = False,
    invert: bool = False,
    batch_size: int = 128,
    device: str = "auto",
) -> None:
    """Label image files.

    Args:
        run: A run folder, or ar-capsnet-small.mnist.
        images: Image files, and folders to search for them.
        json: Print a JSON object on a line for each image.
        csv: Write a table to this file; - is standard output.
        capsules: Add each class's capsule vector to the JSON or the CSV.
        invert: Swap light and dark first, as for ink on paper given to an MNIST model.
        batch_size: The images in one pass.
        device: cpu, cuda, cuda:1, mps and so on.
    """
    if not images:
        raise TorchcapsError("predict needs image files or folders after the run")
    if capsules and not json and csv is None:
        raise TorchcapsError("--capsules needs --json or --csv")
    if csv is not None and csv.startswith("-") and (json or csv != "-"):
        raise TorchcapsError("--csv needs a file name, or - for standard output without --json")
    from torchcaps import training
    from torchcaps.inference.predictions_csv import check_target

    if csv not in (None, "-"):
        check_target(Path(str(csv)))
    results = training.predict(
        run, images, invert=invert, capsules=capsules, batch_size=batch_size, device=device
    )
    if csv == "-":
        table = io.StringIO()
        training.write_csv(results, table)
        _print_table(table.getvalue())
    elif csv is not None:
        training.write_csv(results, csv)
        tell(f"Wrote {len(results):,} rows to {csv}.")
    for result in results:
        if json:
            print(dumps(result))
        elif csv is None:
            show(_line(result))


def _print_table(text: str) -> None:
    if sys.stdout.isatty():
        for line in text.rstrip("\n").split("\n"):
            show(line)
    else:
        encoding = sys.stdout.encoding or "utf-8"
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))


def _line(result: Mapping[str, Any]) -> str:
    present = result.get("labels", [result["label"]])
    best = sorted(result["scores"].items(), key=lambda pair: -pair[1])
    scores = ", ".join(f"{n}: {s:.3f}" for n, s in best[: max(_SCORES_SHOWN, len(present))])
    return f"{result['path']}  {', '.join(present) or '(no label)'}  ({scores})"
