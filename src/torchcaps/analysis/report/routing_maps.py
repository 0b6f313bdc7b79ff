"""The couplings of the example images, as tables of small maps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torchcaps.analysis.routing import Routing

MAX_SHOWN = 10  # Classes, or channels, along one side of a table.
_MAX_BYTES = 1_200_000
_BYTES_AROUND_A_MAP = 250


@dataclass(frozen=True, kw_only=True, eq=False)
class MapTable:
    """Maps [rows, columns, H, W] that share one colour scale."""

    title: str
    corner: str
    rows: Sequence[str]
    columns: Sequence[str]
    maps: np.ndarray
    even: float

    @property
    def reach(self) -> float:
        """The scale's half width; its floor keeps rounding from looking like routing."""
        return max(float(np.abs(self.maps - self.even).max()), self.even / 20)


def map_tables(routing: Routing, names: Sequence[str]) -> list[list[MapTable]]:
    """The tables of as many images as the page has room for, and at least one."""
    build = _iterations if routing.kind == "dynamic" else _layers
    tables = [build(routing, image, names) for image in range(len(routing.scores))]
    size = sum(3 * t.maps.size + _BYTES_AROUND_A_MAP * t.maps[..., 0, 0].size for t in tables[0])
    return tables[: max(1, _MAX_BYTES // size)]


def _shown_classes(scores: np.ndarray, names: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    shown = np.sort(np.argsort(-scores, kind="stable")[:MAX_SHOWN])
    return shown, [f"{names[label]}\n{scores[label]:.2f}" for label in shown]


def _iterations(routing: Routing, image: int, names: Sequence[str]) -> list[MapTable]:
    shown, headings = _shown_classes(routing.scores[image], names)
    maps = np.stack([stage[image][..., shown] for stage in routing.maps]).transpose(0, 3, 1, 2)
    table = MapTable(
        title="From each position to each class",
        corner="class\nscore",
        rows=[f"iteration {stage + 1}" for stage in range(len(maps))],
        columns=headings,
        maps=maps,
        even=1 / routing.choices[0],
    )
    return [table]


def _layers(routing: Routing, image: int, names: Sequence[str]) -> list[MapTable]:
    tables = []
    for layer, stage in enumerate(routing.maps, start=1):
        maps = stage[image].transpose(3, 2, 0, 1)[:MAX_SHOWN]
        if layer == len(routing.maps):
            shown, headings = _shown_classes(routing.scores[image], names)
            title, corner = f"Layer {layer}: the class capsules", "class\nscore"
        else:
            shown = np.arange(maps.shape[1])[:MAX_SHOWN]
            headings = [str(channel) for channel in shown]
            title, corner = f"Layer {layer}: at each position", "output"
        table = MapTable(
            title=title,
            corner=corner,
            rows=[f"input {channel}" for channel in range(len(maps))],
            columns=headings,
            maps=maps[:, shown],
            even=1 / routing.choices[layer - 1],
        )
        tables.append(table)
    return tables
