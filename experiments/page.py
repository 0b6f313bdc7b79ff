"""Fills the tables of docs/results.md from the files in experiments/results/.

python experiments/page.py
"""

import re
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import equivariance
import figures
from defaults import CASES
from harder import DEPTHS, SIZES

PAGE = Path(__file__).parents[1] / "docs" / "results.md"
NAMES = {"capsnet": "CapsNet", "ar-capsnet": "AR CapsNet", "cnn": "CNN"}
VARIANTS = {
    "capsnet-shared": "CapsNet, shared matrices",
    "capsnet-small": "`capsnet-small`",
    "capsnet-small-1": "`capsnet-small`, one iteration",
    "capsnet-small-digits": "`capsnet-small`, recipe `digits`",
    "cnn-small": "`cnn-small`",
}
CLUTTER_NAMES = {
    "capsnet-1": "CapsNet, one iteration",
    "capsnet-3": "CapsNet",
    "sharp-1": "`capsnet-small`, one iteration",
    "sharp-3": "`capsnet-small`, sharp",
    "cnn": "CNN",
}
PUBLISHED = {"capsnet": "99.75%", "ar-capsnet": "99.46%", "cnn": "99.61%"}
PUBLISHED_SIGNALS = {"ECG5000": "94.2%", "CricketX": "84.9%", "FordA": "96.1%"}
PUBLISHED_ABLATION = {
    (1, "false"): "99.66%",
    (1, "true"): "99.71%",
    (3, "false"): "99.65%",
    (3, "true"): "99.75%",
}


def recorded(group: str, file: str = "mnist", figure: str = "test") -> dict[str, dict[str, Any]]:
    """The group's runs that have the figure."""
    results = figures.read(figures.FOLDER / f"{file}.json")
    return {
        name.removeprefix(f"{group}/"): result
        for name, result in results.items()
        if name.startswith(f"{group}/") and figure in result
    }


def captioned(table: str, results: dict[str, dict[str, Any]]) -> str:
    """The table over its processor. Where there are several, each result must be one row."""
    rows = defaultdict(list)
    for row, result in enumerate(results.values(), 1):
        rows[f"{result['hardware']}, {result['precision']}"].append(str(row))
    machines = [
        f"Row{'s' * (len(numbers) > 1)} {', '.join(numbers)}: {machine}"
        if len(rows) > 1
        else machine
        for machine, numbers in rows.items()
    ]
    return f"{table}\n\n*{'. '.join(machines)}.*"


def three_epochs() -> str:
    results = recorded("three-epochs")
    rows = [
        [
            NAMES[model],
            f"{result['test']:.2%}",
            f"{result['seconds'] / result['epochs']:.0f} s",
            f"{result['outside_step']:.1%}",
            f"{result['peak_gb']:.2f} GB" if result["peak_gb"] else "",
        ]
        for model, result in results.items()
    ]
    headings = ["accuracy", "epoch", "overhead", "peak memory"]
    return captioned(figures.table(["network", *headings], rows), results)


def minutes(result: dict[str, Any]) -> str:
    return f"{result['seconds'] / 60:.1f}"


def percents(results: dict[str, dict[str, Any]], figure: str) -> dict[str, str]:
    return {name: f"{result[figure]:.2%}" for name, result in results.items()}


def compared(
    results: dict[str, dict[str, Any]], figure: str = "test", /, **beside: dict[str, str]
) -> str:
    """A row for each network, with a column of other figures for each keyword."""
    rows = [
        [
            (NAMES | VARIANTS)[model.rpartition("/")[2]],
            f"{result[figure]:.2%}",
            *(column.get(model, "") for column in beside.values()),
            f"{result['parameters']:,}",
            result["epochs"],
            minutes(result),
        ]
        for model, result in results.items()
    ]
    headings = ["accuracy", *beside, "parameters", "epochs", "minutes"]
    return captioned(figures.table(["network", *headings], rows), results)


def equal_time() -> str:
    return compared(recorded("equal-time"), published=PUBLISHED)


def fashion() -> str:
    return compared(recorded("fashion", "harder"))


def affnist() -> str:
    results = recorded("affnist", "harder")
    return compared(
        results,
        validation=percents(results, "validation"),
        published={"capsnet": "79%", "ar-capsnet": "91.6%", "cnn": "66%"},
    )


def overlapping() -> str:
    results = {
        f"{group}/{name}": result
        for group in ("overlapping", "controls", "multimnist")
        for name, result in sorted(recorded(group, "harder").items())
    }
    beside = {
        "per digit": percents(results, "top_k_recall"),
        "by threshold": percents(results, "test"),
    }
    return compared(results, "top_k_accuracy", **beside)


def cifar() -> str:
    return compared(recorded("cifar", "harder"))


def grid() -> str:
    results = recorded("grid", "harder")

    def cells(result: dict[str, Any]) -> list[str]:
        return [f"{result['test']:.2%}", f"{result['parameters']:,}", minutes(result)]

    rows = [[L, *(cell for D in SIZES for cell in cells(results[f"{L}-{D}"]))] for L in DEPTHS]
    headings = [heading for D in SIZES for heading in (f"D = {D}", "parameters", "minutes")]
    return captioned(figures.table(["`depth`", *headings], rows), results)


def small() -> str:
    rows, results = [], {}
    for group, model in {"small": "ar-capsnet-small", "efficient": "efficient-capsnet"}.items():
        runs = recorded(group)
        results |= {f"{group}/{seed}": run for seed, run in runs.items()}
        rows.append(
            [
                f"`{model}`",
                f"{statistics.mean(run['test'] for run in runs.values()):.3%}",
                ", ".join(f"{100 * run['test']:.2f}" for run in runs.values()),
                ", ".join(str(run["epochs"]) for run in runs.values()),
                max((minutes(run) for run in runs.values()), key=float),
            ]
        )
    headings = ["network", "accuracy", "by seed", "epochs", "minutes"]
    return captioned(figures.table(headings, rows), results)


def ablation() -> str:
    results, rows = recorded("ablation"), []
    for (iterations, decoder), published in PUBLISHED_ABLATION.items():
        runs = [r for name, r in results.items() if name.startswith(f"{iterations}-{decoder}-")]
        scores = [100 * run["test"] for run in runs]
        rows.append(
            [
                iterations,
                "yes" if decoder == "true" else "no",
                f"{statistics.mean(scores):.2f}% ± {statistics.stdev(scores):.2f}",
                ", ".join(f"{score:.2f}" for score in scores),
                published,
                f"{statistics.median(run['seconds'] for run in runs) / 60:.1f}",
            ]
        )
    headings = ["iterations", "decoder", "accuracy", "by seed", "published", "median minutes"]
    return captioned(figures.table(headings, rows), results)


def _moved() -> equivariance.Summaries:
    """The recorded equivariance, with the networks' titles in place of their folders."""
    titles = {f"equal-time/{model}": title for model, title in NAMES.items()}
    titles["unaugmented/ar-capsnet"] = "AR CapsNet, unaugmented"
    results = {}
    for name, result in figures.read(figures.FOLDER / "equivariance.json").items():
        run, comma, kind = name.partition(",")
        run = re.sub(r"/\d+-(.*)/seed-0", r"/\1", run)  # A comparison's folder for the row.
        if (run, kind) != ("unaugmented/ar-capsnet", " untrained"):  # The same as the other's.
            results[titles[run] + comma + kind] = result
    return results


def ratios() -> str:
    return equivariance.ratio_table(_moved())


def cosines() -> str:
    def cell(axes: list[list[float]]) -> str:
        return ", ".join(f"{mean:+.2f} ({share:.0%})" for mean, share in axes).replace("-", "−")

    results = {name: result["cosines"] for name, result in _moved().items()}
    rows = [[name, *map(cell, kinds.values())] for name, kinds in results.items()]
    return figures.table(["network", *results["CapsNet"]], rows)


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


def _with_interval(result: dict[str, Any]) -> str:
    low, high = result["accuracy_interval"]
    return f"{result['accuracy']:.1%} ({100 * low:.1f} to {100 * high:.1f})"


def _difference(result: dict[str, Any]) -> str:
    if result["difference_interval"] is None:
        return ""
    low, high = (f"{100 * end:+.1f}" for end in result["difference_interval"])
    return f"{low} to {high}".replace("-", "−")


def heads() -> str:
    results = recorded("heads", "photographs", "accuracy")
    pair = results["capsule-head"], results["pooled-head"]
    shares = {
        "both named, side by side": "side_by_side_both",
        "both named, stacked": "one_above_both",
        "evidence, side by side": "side_by_side_evidence",
        "evidence, stacked": "one_above_evidence",
        "test pictures called familiar": "own_familiar",
        "ETH-80 called familiar": "others_familiar",
    }
    rows = [
        ["accuracy", *map(_with_interval, pair)],
        ["difference", _difference(pair[0]), ""],
        *([title, *(f"{each[key]:.0%}" for each in pair)] for title, key in shares.items()),
        ["ROC AUC of familiarity", *(f"{each['auroc']:.3f}" for each in pair)],
    ]
    return captioned(figures.table(["", "`capsule-head`", "`pooled-head`"], rows), results)


def routings() -> str:
    results = recorded("routings", "photographs", "accuracy")
    keys = "side_by_side_both", "one_above_both", "side_by_side_evidence"
    rows = [
        [
            f"`{name.rpartition('=')[2]}`",
            _with_interval(result),
            *(f"{result[key]:.0%}" for key in keys),
        ]
        for name, result in results.items()
    ]
    headings = [
        "validation accuracy",
        "both, side by side",
        "both, stacked",
        "evidence, side by side",
    ]
    return captioned(figures.table(["routing", *headings], rows), results)


def signals() -> str:
    rows, results = [], figures.read(figures.FOLDER / "signals.json")
    for name, published in PUBLISHED_SIGNALS.items():
        ours, control = results[f"{name}/capsule-head"], results[f"{name}/pooled-head"]
        cells = _with_interval(ours), _with_interval(control), _difference(ours), published
        rows.append([name, *cells, minutes(ours)])
    headings = ["`capsule-head`", "`pooled-head`", "difference", "InceptionTime", "minutes"]
    return captioned(figures.table(["set", *headings], rows), results)


def viewpoints() -> str:
    results = figures.read(figures.FOLDER / "viewpoints.json")
    cells = _with_interval, _difference
    rows = [
        [
            f"`{name}`",
            *(cell(result[views]) for views in ("familiar", "new") for cell in cells),
            round(result["epochs"]),
        ]
        for name, result in results.items()
    ]
    headings = ["routing", "familiar views", "difference", "new views", "difference", "epochs"]
    return captioned(figures.table(headings, rows), results)


def clutter() -> str:
    results = figures.read(figures.FOLDER / "clutter.json")
    spoilt = [key for key, value in results["cnn"].items() if isinstance(value, dict)]
    rows = []
    for name, result in results.items():
        accuracies = (f"{result[key]['accuracy']:.1%}" for key in spoilt)
        even = f"{result['evenness']:.2%}" if "evenness" in result else ""
        rows.append([CLUTTER_NAMES[name], even, *accuracies])
        if result["clean"]["difference"] is not None:
            rows.append(["*difference*", "", *(_difference(result[key]) for key in spoilt)])
    return captioned(figures.table(["network", "evenness", *spoilt], rows), results)


def clutter_shares() -> str:
    results = figures.read(figures.FOLDER / "clutter.json")
    columns = [
        (kind, key) for kind in ("noise 0.4", "strokes 4") for key in ("couplings", "evidence")
    ]
    rows = [
        [
            CLUTTER_NAMES[name],
            *(f"{each[kind][f'{key}_clean']:.1%} → {each[kind][key]:.1%}" for kind, key in columns),
        ]
        for name, each in results.items()
        if "evenness" in each
    ]
    return figures.table(["network", *(f"{kind}: {key}" for kind, key in columns)], rows)


def filled(text: str) -> str:
    """The page with what lies between `<!-- NAME -->` and `<!-- end -->` made anew."""
    on_mnist = (small, equal_time, three_epochs, ablation, ratios, cosines, other_sizes)
    on_harder_data = (clutter, clutter_shares, affnist, overlapping, fashion, cifar, grid)
    of_heads = (heads, routings, signals, viewpoints)
    tables = {table.__name__: table for table in (*on_mnist, *on_harder_data, *of_heads)}
    return re.sub(
        r"(?s)<!-- (\w+) -->.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n\n{tables[found[1]]()}\n\n<!-- end -->",
        text,
    )


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
