"""`Sample`: one input, with all that its file said about it."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import numpy as np

from torchcaps.messages import format_list, warn

Shape = tuple[int, ...]  # channels, then one, two or three axes
Range = tuple[float, float]

UNIT: Range = (0.0, 1.0)
BYTE: Range = (0.0, 255.0)
WORD: Range = (0.0, 65535.0)


@dataclass(frozen=True, eq=False)
class Sample:
    """A signal, an image or a volume. Whatever its file does not state is None or empty.

    Attributes:
        values: [C,L], [C,H,W] or [C,D,H,W], in the file's own units.
        name: Its file or its place, for messages.
        scale: The values of black and white, as (0, 255) in an 8-bit picture.
        window: Those that a DICOM file asks for, by its window or else by its bits.
        shown: What a plain viewer shows, where that is less than `values` or in another order.
        spacing: The millimetres between neighbours along each axis.
        affine: [4,4], from a voxel's (d, h, w) to millimetres right, anterior and superior.
        rate: Samples in a second.
        channel_names: What each channel is called.
        units: What each channel is measured in; empty text where that is not stated.
        patient: The patient's ID.
        modality: As DICOM names it, such as CT or MR.
        notes: Sentences on how it was read, for the data's summary.
        caveats: What was discarded or assumed. Each is one warning, however many samples have it.
    """

    values: np.ndarray
    _: KW_ONLY
    name: str = ""
    scale: Range | None = None
    window: Range | None = None
    shown: np.ndarray | None = None
    spacing: tuple[float, ...] | None = None
    affine: np.ndarray | None = None
    rate: float | None = None
    channel_names: tuple[str, ...] = ()
    units: tuple[str, ...] = ()
    patient: str | None = None
    modality: str | None = None
    notes: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()

    def bare(self, values: np.ndarray) -> "Sample":
        """The same case with other values, for which what its file stated does not hold."""
        return Sample(values, name=self.name, notes=self.notes, caveats=self.caveats)

    def with_caveat(self, caveat: str) -> Self:
        return replace(self, caveats=(*self.caveats, caveat))


class Caveats:
    """Gathers the caveats of many samples into one warning for each kind."""

    def __init__(self, *samples: Sample) -> None:
        self._names: dict[str, dict[str, None]] = {}
        for sample in samples:
            self.add(sample)

    def add(self, sample: Sample) -> None:
        for caveat in sample.caveats:
            self._names.setdefault(caveat, {})[sample.name] = None

    def warn(self) -> None:
        """Warn of those that were added since the last call."""
        gathered, self._names = self._names, {}
        for caveat, names in gathered.items():
            warn(f"{caveat}: {format_list(list(names), 3)}")
