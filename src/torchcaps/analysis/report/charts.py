"""The page's charts. No name of a user's goes into one: names are set as text around them."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import color_sequences
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm, to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from torchcaps.analysis.report.pictures import data_url

BLUE, ORANGE, GREY, INK = "#1f5fa8", "#d9730d", "#8a939e", "#39424e"
CLASS_COLOURS = [to_hex(colour) for colour in color_sequences["tab10"]]
_LINES: dict[str, dict[str, Any]] = {
    "run": {"color": BLUE, "marker": "o", "label": "this run"},
    "compared": {"color": ORANGE, "marker": "s", "linestyle": "--", "label": "compared run"},
    "train": {"color": GREY, "marker": "s", "linestyle": "--", "label": "training"},
    "validation": {"color": BLUE, "marker": "o", "label": "validation"},
}
_STYLE = {
    "font.size": 9,
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e9ed",
    "xtick.color": INK,
    "ytick.color": INK,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "legend.handlelength": 1.6,
    "legend.columnspacing": 1.2,
    "legend.borderpad": 0,
    "svg.hashsalt": "torchcaps",  # Equal reports are equal files.
}


@contextmanager
def style() -> Iterator[None]:
    """The context to draw in. The user's own settings are ignored, and are back afterwards."""
    with matplotlib.style.context(["default", _STYLE]):
        yield


def training(curves: Mapping[str, np.ndarray], name: str, kept_epoch: object) -> str:
    """Rows of (epoch, value) under the keys "train" and "validation"."""
    axes = _axes("epoch", name)
    for key, points in curves.items():
        axes.plot(*points.T, **_LINES[key], markevery=max(1, len(points) // 25))
    if isinstance(kept_epoch, int):
        axes.axvline(kept_epoch, color=ORANGE, linewidth=1, linestyle=":", label="kept")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    if name == "accuracy":
        axes.yaxis.set_major_formatter(lambda share, _: f"{round(100 * share, 2):g}%")
    return _svg(axes)


def robustness(amounts: Sequence[float], curves: Mapping[str, Sequence[float]], name: str) -> str:
    """Accuracy against one distortion."""
    axes = _axes(name, "accuracy")
    for key, accuracy in curves.items():
        axes.plot(amounts, accuracy, **_LINES[key], clip_on=False)
    axes.set_ylim(0, 1)
    axes.locator_params("x", nbins=6)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _svg(axes, legend=len(curves) > 1)


def roc(curves: Sequence[tuple[np.ndarray, np.ndarray]]) -> str:
    """Rates of false and of true positives, in `CLASS_COLOURS`."""
    axes = Figure(figsize=(3.5, 3.2)).add_axes(
        (0.2, 0.15, 0.74, 0.81), xlabel="false positive rate", ylabel="true positive rate (recall)"
    )
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8, linestyle=":")
    for rates, colour in zip(curves, CLASS_COLOURS, strict=False):
        axes.plot(*rates, color=colour, linewidth=1.3)
    axes.set(xlim=(-0.02, 1), ylim=(0, 1.02))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.grid()
    return _svg(axes, legend=False)


def cosines(
    edges: Sequence[float], oriented: Sequence[int], unoriented: Sequence[int], counted: str
) -> str:
    """Two histograms of the same cosines."""
    axes = _axes("cosine: −1 opposite, +1 the same way", counted)
    axes.stairs(oriented, edges, fill=True, color=BLUE, label="oriented")
    axes.stairs(unoriented, edges, color=ORANGE, linewidth=1.3, label="signs from the SVD")
    axes.set_xticks([-1, -0.5, 0, 0.5, 1])
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return _svg(axes)


def confusion(counts: np.ndarray) -> str:
    """A confusion matrix that is too large for a table, by class number."""
    figure = Figure(figsize=(5.4, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted class, by number", ylabel="true class, by number")
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    drawn = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 1), interpolation="none")
    figure.colorbar(drawn, label="share of the true class", format=PercentFormatter(1))
    return _svg(axes, legend=False)


def _axes(across: str, up: str) -> Axes:
    # Fixed margins: a layout engine would double the time to draw.
    axes = Figure(figsize=(3.5, 2.5)).add_axes((0.2, 0.18, 0.76, 0.7), xlabel=across, ylabel=up)
    axes.grid(axis="y")
    return axes


def _svg(axes: Axes, legend: bool = True) -> str:
    if legend:
        axes.legend(loc="lower right", bbox_to_anchor=(1.03, 1.01), ncols=3)
    figure, file = axes.figure, io.BytesIO()
    assert isinstance(figure, Figure)
    figure.savefig(file, format="svg", metadata={"Date": None})
    return data_url("image/svg+xml", file.getvalue())
