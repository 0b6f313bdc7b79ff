"""`torchcaps compare`."""

import re
from json import dumps
from pathlib import Path
from typing import Annotated, Any, Literal

from torchcaps.cli import flags, values
from torchcaps.cli.terminal import show, show_table, stopping_politely
from torchcaps.errors import TorchcapsError


def compare(
    *,
    model: Annotated[tuple[str, ...], flags.REPEATED],
    out: Path,
    data: str = "mnist-sample",
    seeds: int = 1,
    folds: int | None = None,
    seed: int = 0,
    metric: Literal["accuracy", "balanced-accuracy", "roc-auc"] | None = None,
    json: bool = False,
    recipe_flags: flags.RecipeFlags = flags.RECIPE,
    data_flags: flags.DataFlags = flags.DATA,
    machine_flags: flags.MachineFlags = flags.MACHINE,
) -> None:
    """Train several networks on the same splits, and compare them with intervals.

    Args:
        model: A row, as NAME or NAME:KEY=VALUE,KEY=VALUE. A key is an option of the model, a key
            of the recipe, or recipe, image_size or fit. Repeat it; the first row is the reference.
        out: The folder for the runs and the results. The same command continues in it.
        data: As for train.
        seeds: How many times everything is repeated.
        folds: Cross-validate over this many folds of the training data. Without it, the test
            split is scored, or a fifth of data that has none.
        seed: The first seed; the others count up from it.
        metric: What the verdicts judge by. By default accuracy, or balanced accuracy if the classes
            differ in size.
        json: Print one JSON object.
    """
    data_options = flags.data_keywords(data_flags)
    with stopping_politely(f"The same command continues {out}."):
        from torchcaps import comparison
        from torchcaps.comparison.folder import PAGE
        from torchcaps.comparison.tables import cells

        rows = [comparison.Row(*_parse_row(text), name=text) for text in model]
        result = comparison.compare(
            rows,
            data,
            out=out,
            seeds=seeds,
            folds=folds,
            seed=seed,
            metric=metric,
            **data_options,
            **recipe_flags.keywords(*(row.model for row in rows)),
            **machine_flags.keywords(),
        )
    if json:
        print(dumps(result))
    else:
        show_table(cells(result))
        for line in ["", *result["notes"], f"The table with a plot: {out / PAGE}"]:
            show(line)
    if failed := [row for row in result["rows"] if row["error"] is not None]:
        raise TorchcapsError("\n".join(f"{row['model']} failed {row['error']}" for row in failed))


def _parse_row(text: str) -> tuple[str, dict[str, Any]]:
    """`NAME:KEY=VALUE,…`. A comma that no `KEY=` follows belongs to a value, as in `sizes=4,8`."""
    name, _, rest = (part.strip() for part in text.partition(":"))
    pairs = re.split(r",(?=\s*[\w.-]+\s*=)", rest.rstrip(",")) if rest else []
    settings = values.model_options([name], "--model", pairs)
    if isinstance(settings.get("image_size"), str):
        settings["image_size"] = values.image_size(settings["image_size"])
    return name, settings
