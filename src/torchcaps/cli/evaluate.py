"""`torchcaps evaluate`."""

from collections.abc import Mapping
from json import dumps
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from torchcaps.cli.terminal import is_later_process, show, show_table

_OVERALL = {
    "balanced_accuracy": "Balanced accuracy",
    "mean_average_precision": "Mean average precision",
    "macro_f1": "Macro F1",
    "micro_f1": "Micro F1",
    "top_k_accuracy": "Images whose k labels are their k highest scores",
    "top_k_recall": "Labels among their image's k highest scores",
}
_MAX_COLUMNS = 26
_MAX_CONFUSIONS = 15


def evaluate(
    run: Path,
    /,
    *,
    data: str | None = None,
    json: bool = False,
    label_column: str | None = None,
    channels_last: Annotated[bool | None, Parameter(negative="--channels-first")] = None,
    batch_size: int = 128,
    device: str = "auto",
    precision: str = "float32",
) -> None:
    """Score a run on the test split of some data, or on all of it if there is none.

    Args:
        run: A run folder, or ar-capsnet-small.mnist.
        data: A file, a folder or a built-in name. By default what the run was trained on.
        json: Print one JSON object.
        label_column: The heading of a table's labels.
        channels_last: The layout of arrays whose shape leaves it open.
        batch_size: The images in one pass.
        device: cpu, cuda, cuda:1, mps and so on.
        precision: float32, bfloat16, float16 or auto.
    """
    if is_later_process():
        return
    from torchcaps import training

    result = training.evaluate(
        run,
        data,
        batch_size=batch_size,
        device=device,
        precision=precision,
        label_column=label_column,
        channels_last=channels_last,
    )
    if json:
        print(dumps(result))
    else:
        _show_result(result)


def _show_result(result: Mapping[str, Any]) -> None:
    kind = "test images" if result["split"] == "test" else "images"
    title = "Accuracy" if "confusion_matrix" in result else "Accuracy (every label right)"
    show(f"{title}: {result['accuracy']:.2%} of {result['count']:,} {kind}")
    for key, name in _OVERALL.items():
        if key in result:
            show(f"{name}: {_percent(result[key])}")
    show()
    rows = [
        [name, *(_percent(each[key]) for key in ("precision", "recall", "f1")), each["count"]]
        for name, each in result["classes"].items()
    ]
    show_table([["class", "precision", "recall", "F1", "images"], *rows])
    if "confusion_matrix" in result:
        show()
        _show_confusions(list(result["classes"]), result["confusion_matrix"])


def _show_confusions(names: list[str], matrix: list[list[int]]) -> None:
    if len(names) <= _MAX_COLUMNS:
        show("Confusion matrix: a row for each true class, a column for each prediction")
        show_table([["", *names], *([name, *row] for name, row in zip(names, matrix, strict=True))])
        return
    mistakes = [
        (names[true], names[said], count)
        for true, row in enumerate(matrix)
        for said, count in enumerate(row)
        if count and said != true
    ]
    mistakes.sort(key=lambda mistake: -mistake[2])
    show("The commonest confusions (--json has the whole matrix)")
    show_table([("true", "predicted", "images"), *mistakes[:_MAX_CONFUSIONS]])


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2%}"
