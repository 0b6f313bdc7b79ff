"""Runs the code of docs/tutorial.md, and draws that page's pictures from its variables."""

import argparse
import io
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure, FigureBase
from matplotlib.patches import Circle
from numpy.typing import ArrayLike
from PIL import Image

from torchcaps import ops
from torchcaps.analysis import Routing

DOCS = Path(__file__).parents[1] / "docs"
BLUE, ORANGE, GREY = "#1f6fb2", "#d95f02", "#999999"


def squash(page: SimpleNamespace) -> Figure:
    figure = Figure((8, 2.8), layout="constrained")
    plane, curve = figure.subplots(1, 2)
    _unit_circle(plane, xlim=(-2.6, 1.2), ylim=(-0.3, 2))
    for s in page.s:
        _arrow(plane, s, GREY, 1.5)
        _arrow(plane, ops.squash(s), ORANGE, 2.5)
    plane.set_title("s in grey, squash(s) in orange", fontsize=10)
    lengths = torch.linspace(0, 4, 200)
    curve.plot(lengths, ops.squash(lengths[:, None]), color=BLUE)
    curve.plot(page.s.norm(dim=-1), ops.squash(page.s).norm(dim=-1), "o", color=ORANGE)
    curve.set(xlabel="length of s", ylabel="length of squash(s)", xlim=(0, 4), ylim=(0, 1))
    return figure


def agreement(page: SimpleNamespace) -> Figure:
    figure = Figure((8, 5.4), layout="constrained")
    grid = figure.subplots(2, len(page.couplings))
    for step, couplings in enumerate(page.couplings[:, 0]):
        wholes = ops.dynamic_routing(page.u[None], page.weight, iterations=step + 1)[0]
        for j, name in enumerate("AB"):
            axes = grid[j, step]
            _unit_circle(axes, xlim=(-1.05, 1.05), ylim=(-1.05, 1.05))
            _arrow(axes, wholes[j], ORANGE, 3)
            for vote, coupling in zip(page.votes[:, j], couplings[:, j], strict=True):
                _arrow(axes, vote, BLUE, 3 * float(coupling))
            facts = f"mean coupling {couplings[:, j].mean():.2f}\nlength {wholes[j].norm():.2f}"
            axes.text(0, -0.85, facts, ha="center", fontsize=9)
            axes.set_title(f"{name}, iteration {step + 1}", fontsize=10)
    figure.supxlabel("blue: the votes, as thick as their couplings; orange: the result", size=10)
    return figure


def reconstruction(page: SimpleNamespace) -> Figure:
    figure = Figure((8, 2.7), layout="constrained")
    grid = figure.subplots(3, 10)
    for label, (top, middle, bottom) in enumerate(grid.T):
        first = page.test_labels.tolist().index(label)
        _tile(top, page.test_images[first, 0])
        middle.bar(range(10), page.out.scores[first].tolist(), color=BLUE)
        middle.set(ylim=(0, 1), xticks=[label], yticks=[] if label else [0, 1])
        _tile(bottom, page.redrawn[first, 0])
    _name_rows(grid, ["image", "lengths", "redrawn"])
    return figure


def perturbation(page: SimpleNamespace) -> Figure:
    elements = np.argsort(-page.moved.changes.mean(axis=1))[:4]
    figure = Figure((8, 2.9), layout="constrained")
    grid = figure.subplots(len(elements), len(page.moved.offsets))
    for row, element in zip(grid, elements, strict=True):
        for axes, picture in zip(row, page.moved.pictures[element], strict=True):
            _tile(axes, picture[0])
    _name_rows(grid, [f"element {element}" for element in elements])
    _name_columns(grid, [f"{offset:+.1f}" if offset else "0" for offset in page.moved.offsets])
    return figure


def couplings(page: SimpleNamespace) -> Figure:
    return _by_iteration(page.routing)


def choosing(page: SimpleNamespace) -> Figure:
    return _by_iteration(page.chosen)


def _by_iteration(routing: Routing) -> Figure:
    maps = np.concatenate(routing.maps).transpose(0, 3, 1, 2)
    figure = Figure((8, 2.3), layout="constrained")
    grid = _coupling_maps(figure, maps)
    _name_rows(grid, [f"iteration {step + 1}" for step in range(len(maps))])
    _name_columns(grid, [f"class {label}" for label in range(maps.shape[1])])
    return figure


def attention(page: SimpleNamespace) -> Figure:
    maps = page.attended[0].transpose(2, 3, 0, 1)
    figure = Figure((7, 4.2), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=(1, 4))
    _tile(left.subplots(), page.digit[0])
    grid = _coupling_maps(right, maps)
    _name_rows(grid, [f"output {n}" for n in range(maps.shape[0])])
    _name_columns(grid, [f"input {m}" for m in range(maps.shape[1])])
    return figure


def _unit_circle(axes: Axes, **limits: tuple[float, float]) -> None:
    axes.add_patch(Circle((0, 0), 1, fill=False, color=GREY, linestyle=":"))
    axes.set(aspect="equal", **limits)
    axes.set_axis_off()


def _arrow(axes: Axes, tip: torch.Tensor, colour: str, width: float) -> None:
    style = {"arrowstyle": "-|>", "color": colour, "linewidth": width, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", tip.tolist(), (0, 0), arrowprops=style)


def _tile(axes: Axes, picture: ArrayLike) -> None:
    axes.imshow(np.asarray(picture), cmap="gray", vmin=0, vmax=1)
    axes.set(xticks=[], yticks=[])


def _coupling_maps(figure: FigureBase, maps: np.ndarray) -> np.ndarray:
    """A grid of maps whose columns share one softmax. An even split is white."""
    grid, scale = figure.subplots(*maps.shape[:2]), CenteredNorm(1 / maps.shape[1])
    scale.autoscale(maps)
    for place in np.ndindex(grid.shape):
        grid[place].imshow(maps[place], cmap="RdBu_r", norm=scale)
        grid[place].set(xticks=[], yticks=[])
    bar = figure.colorbar(grid[0, 0].images[0], ax=grid, label="coupling")
    bar.ax.set_ylim(maps.min(), maps.max())
    return grid


def _name_rows(grid: np.ndarray, names: list[str]) -> None:
    for axes, name in zip(grid[:, 0], names, strict=True):
        axes.set_ylabel(name, rotation=0, ha="right", va="center", fontsize=9)


def _name_columns(grid: np.ndarray, names: list[str]) -> None:
    for axes, name in zip(grid[0], names, strict=True):
        axes.set_title(name, fontsize=9)


def draw(variables: dict, folder: Path) -> None:
    """Writes every picture, in 256 colours to keep the files small."""
    for plot in (squash, agreement, reconstruction, perturbation, couplings, choosing, attention):
        full = io.BytesIO()
        plot(SimpleNamespace(**variables)).savefig(full, dpi=100)
        picture = Image.open(full).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
        picture.save(folder / f"tutorial-{plot.__name__}.png", optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=DOCS / "images", help="a folder")
    folder = parser.parse_args().out
    folder.mkdir(parents=True, exist_ok=True)
    text, variables = (DOCS / "tutorial.md").read_text(encoding="utf-8"), {}
    for code in re.findall(r"^```python\n(.*?)^```$", text, re.DOTALL | re.MULTILINE):
        exec(code, variables)
    draw(variables, folder)


if __name__ == "__main__":
    main()
