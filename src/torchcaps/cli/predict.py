"""`torchcaps predict`."""

import heapq
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from json import dumps
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from torchcaps.cli import flags
from torchcaps.cli.terminal import encodable, show, tell
from torchcaps.errors import TorchcapsError

_SCORES_SHOWN = 3


def predict(
    run: Path,
    /,
    *images: Annotated[Path, Parameter(required=True)],
    json: bool = False,
    csv: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    capsules: bool = False,
    explain: Path | None = None,
    fit: Literal["stretch", "crop", "pad", "content"] | None = None,
    invert: bool = False,
    batch_size: int = 128,
    device: str = "auto",
    reading: flags.ReadingFlags = flags.READING,
) -> None:
    """Label pictures, signals or volumes.

    Args:
        run: A run folder, or shipped weights such as ar-capsnet-small.mnist.
        images: Files, and folders to search for them.
        json: Print a JSON object on a line for each input.
        csv: Write a table to this file; - is standard output.
        capsules: Add each class's capsule vector to the JSON or the CSV.
        explain: Write each input into this folder, with the evidence for its label laid over it.
        fit: In place of the run's; content finds the ink and centres it, as in MNIST.
        invert: Swap light and dark first, as for ink on paper given to an MNIST model.
        batch_size: The most inputs in one pass.
        device: cpu, cuda, cuda:1, mps and so on.
    """
    if not images:
        raise TorchcapsError("predict needs files or folders after the run")
    if capsules and not json and csv is None:
        raise TorchcapsError("--capsules needs --json or --csv")
    if csv is not None and csv.startswith("-") and (json or csv != "-"):
        raise TorchcapsError("--csv needs a file name, or - for standard output without --json")
    from torchcaps.inference.prediction import predictions
    from torchcaps.inference.predictions_csv import csv_lines, write_csv

    explainer = None
    if explain is not None:
        from torchcaps.analysis.explanation import Explainer

        explainer = Explainer(explain)
    prints = json or csv in (None, "-")
    results = predictions(
        run,
        images,
        invert=invert,
        capsules=capsules,
        fit=fit,
        reading=reading,
        batch_size=batch_size,
        device=device,
        progress=not (prints and sys.stdout.isatty()),  # A bar would be drawn over the rows.
        explain=explainer.write if explainer else None,
    )
    count = 0

    def passed_on() -> Iterator[Mapping[str, Any]]:
        nonlocal count
        for result in results:
            if json:
                print(dumps(result))
            elif csv is None:
                show(_line(result))
            count += 1
            yield result

    with closing(results):
        if csv == "-":
            _print_table(csv_lines(passed_on()))
        elif csv is not None:
            write_csv(passed_on(), csv)
            tell(f"Wrote {count:,} rows to {csv}.")
        else:
            for _ in passed_on():
                pass
    if explainer:
        tell(f"Wrote {count:,} pictures of the evidence to {explain}.")


def _print_table(lines: Iterable[str]) -> None:
    for line in lines:
        if sys.stdout.isatty():
            show(line.removesuffix("\n"))
        else:
            sys.stdout.write(encodable(line))


def _line(result: Mapping[str, Any]) -> str:
    present = result.get("labels", [result["label"]])
    shown = max(_SCORES_SHOWN, len(present))
    best = heapq.nlargest(shown, result["scores"].items(), key=lambda pair: pair[1])
    scores = ", ".join(f"{name}: {score:.3f}" for name, score in best)
    place = ", ".join(filter(None, [result["path"], result["row"]]))
    familiar = {True: "  familiar", False: "  not familiar", None: ""}[result["familiar"]]
    return f"{place}  {', '.join(present) or '(no label)'}  ({scores}){familiar}"
