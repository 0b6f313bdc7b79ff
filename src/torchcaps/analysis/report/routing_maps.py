"""The couplings of the example images, as tables of small maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from torchcaps.analysis.routing import Routing

MAX_SHOWN = 10  # Classes, or channels, along one side of a table.
_MAX_BYTES = 1_200_000
_BYTES_AROUND_A_MAP = 250
_MEANINGS = {
    ("outputs", True): "The share of their output that the capsules at each position send to each.",
    ("inputs", True): "How much each attends to the capsules at each position.",
    ("outputs", False): "Each input shares itself out among the outputs.",
    ("inputs", False): "Each output shares its attention among the inputs.",
}


@dataclass(frozen=True, kw_only=True, eq=False)
class MapTable:
    """Maps [rows, columns, H, W] that share one colour scale."""

    title: str
    corner: str
    rows: Sequence[str]
    columns: Sequence[str]
    maps: np.ndarray
    even: float
    by_position: bool
    meaning: str

    @property
    def reach(self) -> float:
        """The scale's half width; its floor keeps rounding from looking like routing."""
        return max(float(np.abs(self.maps - self.even).max()), self.even / 20)


def map_tables(routing: Routing, names: Sequence[str]) -> list[list[MapTable]]:
    """A table for each layer, for as many images as the page has room for, and at least one."""
    starts = [index for index, stage in enumerate(routing.stages) if stage["iteration"] == 1]
    layers = [range(*ends) for ends in pairwise([*starts, len(routing.stages)])]
    shown = list(enumerate(layers, start=1))[-MAX_SHOWN:]
    tables = [
        [_table(routing, image, stages, number, names) for number, stages in shown]
        for image in range(len(routing.scores))
    ]
    size = sum(3 * t.maps.size + _BYTES_AROUND_A_MAP * t.maps[..., 0, 0].size for t in tables[0])
    return tables[: max(1, _MAX_BYTES // size)]


def _table(
    routing: Routing, image: int, stages: range, number: int, names: Sequence[str]
) -> MapTable:
    """A row for each iteration, or else for each input in the last iteration."""
    stage, scores = routing.stages[stages[-1]], routing.scores[image]
    if stage["by_position"]:
        steps = stages[-MAX_SHOWN:]
        maps = np.stack([np.moveaxis(routing.maps[step][image], -1, 0) for step in steps])
        rows = [f"iteration {routing.stages[step]['iteration']}" for step in steps]
        rows = rows if len(rows) > 1 else ["couplings"]
    else:
        maps = np.moveaxis(routing.maps[stages[-1]][image], (-1, -2), (0, 1))[:MAX_SHOWN]
        rows = [f"input {channel}" for channel in range(len(maps))]
    if stages.stop == len(routing.stages) and maps.shape[1] == len(names):
        shown = np.sort(np.argsort(-scores, kind="stable")[:MAX_SHOWN])
        title, corner = "The class capsules", "class\nscore"
        headings = [f"{names[label]}\n{scores[label]:.2f}" for label in shown]
    else:
        shown = np.arange(maps.shape[1])[:MAX_SHOWN]
        title, corner, headings = f"Layer {number}", "output", [str(each) for each in shown]
    maps = maps[:, shown]
    return MapTable(
        title=f"{title} ({stage['kind']})",
        corner=corner,
        rows=rows,
        columns=headings,
        maps=maps.mean(2)
        if maps.ndim == 5
        else np.expand_dims(maps, tuple(range(2, 6 - maps.ndim))),
        even=1 / routing.choices[stages[-1]],
        by_position=stage["by_position"],
        meaning=_MEANINGS[stage["sums_over"], stage["by_position"]],
    )
