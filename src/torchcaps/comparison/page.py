"""A comparison's result as one HTML page that loads nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.ticker import MaxNLocator

import torchcaps
from torchcaps.comparison.metrics import TITLES
from torchcaps.comparison.tables import cells
from torchcaps.messages import printable


@dataclass(frozen=True)
class Axis:
    """Round ticks around some shares."""

    ticks: Sequence[float]

    @classmethod
    def around(cls, shares: Sequence[float]) -> "Axis":
        ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(min(shares), max(shares))
        return cls([round(tick, 8) + 0.0 for tick in ticks if abs(tick) < 1 + 1e-8])

    def place(self, share: float) -> str:
        return f"{(share - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]):.2%}"


def render(result: Mapping[str, Any]) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if hasattr(value, "__html__") else printable(value),
    )
    rows = [row for row in result["rows"] if row["error"] is None]
    metric = result["metric"]
    figures = [end for row in rows for end in row[f"{metric}_interval"]]
    figures += [run[metric] for row in rows for run in row["runs"] if run[metric] is not None]
    differences = [end for row in rows for end in row["difference_interval"] or ()]
    return environment.get_template("page.html").render(
        result,
        table=cells(result),
        plotted=rows,
        title=TITLES[metric],
        figure=Axis.around(figures) if figures else None,
        difference=Axis.around([0, *differences]) if differences else None,
        version=torchcaps.__version__,
    )
