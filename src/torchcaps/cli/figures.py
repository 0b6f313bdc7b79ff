"""The figures of `evaluate` as text."""

from collections.abc import Mapping
from typing import Any

from torchcaps.cli.terminal import show, show_table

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


def show_result(result: Mapping[str, Any], noun: str) -> None:
    from torchcaps.inference.statistics import decimals, format_interval, format_percent

    count, classes = result["count"], result["classes"]

    def estimate(figures: Mapping[str, Any], key: str, cases: str) -> str:
        count, interval = figures["count"], figures[f"{key}_interval"]
        line = f"{format_percent(figures[key], count)} of {count:,} {cases}"
        return f"{line} (95% interval {format_interval(interval, count)})" if interval else line

    def area(value: float | None) -> str:
        return "-" if value is None else f"{value:.{2 + decimals(count)}f}"

    cases = f"test {noun}" if result["split"] == "test" else noun
    if result["group_count"]:
        cases += f" in {result['group_count']:,} group{'' if result['group_count'] == 1 else 's'}"
    title = "Accuracy" if "confusion_matrix" in result else "Accuracy (every label right)"
    show(f"{title}: {estimate(result, 'accuracy', cases)}")
    for key, name in _OVERALL.items():
        if key in result:
            show(f"{name}: {format_percent(result[key], count)}")
    show(f"ROC AUC: {area(result['roc_auc'])}")
    positive = result.get("positive_class")
    for name, each in classes.items():
        if "recall_interval" in each:
            role = "Sensitivity" if name == positive else "Specificity"
            title = "Recall" if positive is None else role
            show(f"{title}: {estimate(each, 'recall', f'{noun} of {name}')}")
    show()
    rows = [
        [
            name,
            *(format_percent(each[key], each["count"]) for key in ("precision", "recall", "f1")),
            area(each["roc_auc"]),
            each["count"],
        ]
        for name, each in classes.items()
    ]
    show_table([["class", "precision", "recall", "F1", "ROC AUC", noun], *rows])
    if "confusion_matrix" in result:
        show()
        _show_confusions(result, noun)


def _show_confusions(result: Mapping[str, Any], noun: str) -> None:
    names, matrix = list(result["classes"]), result["confusion_matrix"]
    if len(names) <= _MAX_COLUMNS:
        show("Confusion matrix: a row for each true class, a column for each prediction")
        show_table([["", *names], *([name, *row] for name, row in zip(names, matrix, strict=True))])
    else:
        show("The commonest confusions (--json has them all)")
        show_table([("true", "predicted", noun), *result["confusions"][:_MAX_CONFUSIONS]])
