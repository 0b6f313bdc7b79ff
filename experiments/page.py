"""Fills the tables of docs/results.md from the files in experiments/results/.

python experiments/page.py
"""

import re
from pathlib import Path
from typing import Any

import figures
from defaults import CASES

PAGE = Path(__file__).parents[1] / "docs" / "results.md"
NAMES = {"capsnet": "CapsNet", "ar-capsnet": "AR CapsNet", "cnn": "CNN"}
PUBLISHED = {"capsnet": "99.75%", "ar-capsnet": "99.46%", "cnn": "99.61%"}


def tested(group: str) -> dict[str, dict[str, Any]]:
    results = figures.read(figures.FOLDER / "mnist.json")
    return {
        name.removeprefix(f"{group}/"): result
        for name, result in results.items()
        if name.startswith(f"{group}/") and "test" in result
    }


def machines(results: dict[str, dict[str, Any]]) -> str:
    used = sorted({f"{each['hardware']}, in {each['precision']}" for each in results.values()})
    return f"Measured on {'; '.join(used)}."


def three_epochs() -> str:
    results = tested("three-epochs")
    rows = [
        [
            NAMES[model],
            f"{result['test']:.2%}",
            PUBLISHED[model],
            f"{result['seconds'] / result['epochs']:.0f} s",
            f"{result['outside_step']:.1%}",
            f"{result['peak_gb']:.2f} GB" if result["peak_gb"] else "",
        ]
        for model, result in results.items()
    ]
    headings = ["test accuracy", "published, fully trained", "an epoch", "outside the step", "peak"]
    return f"{figures.table(['network', *headings], rows)}\n\n{machines(results)}"


def other_sizes() -> str:
    models, results = ("capsnet", "ar-capsnet"), figures.read(figures.FOLDER / "defaults.json")
    rows = [
        [
            case.description,
            f"{case.images:,}",
            case.epochs,
            *("{test:.1%}, {peak_gb:.1f} GB".format(**results[f"{name}/{m}"]) for m in models),
        ]
        for name, case in CASES.items()
    ]
    return figures.table(["data", "images", "epochs", *(NAMES[m] for m in models)], rows)


def filled(text: str) -> str:
    """The page with what lies between `<!-- NAME -->` and `<!-- end -->` made anew."""
    tables = {table.__name__: table for table in (three_epochs, other_sizes)}
    return re.sub(
        r"(?s)<!-- (\w+) -->.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n\n{tables[found[1]]()}\n\n<!-- end -->",
        text,
    )


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
