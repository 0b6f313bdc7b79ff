"""One frame of a DICOM file: what its values mean, and where it lies."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from torchcaps.data.sample import BYTE, Range


@dataclass(frozen=True)
class Frame:
    """A frame of a pydicom dataset."""

    dataset: Any
    index: int = 0

    def _numbers(self, sequence: str, name: str) -> list[float]:
        """A tag's numbers. Files of several frames keep the tag in a sequence of this name."""
        own = self.dataset.get("PerFrameFunctionalGroupsSequence") or []
        shared = self.dataset.get("SharedFunctionalGroupsSequence") or []
        groups = [own[self.index], *shared] if self.index < len(own) else shared
        places = [group.get(sequence)[0] for group in groups if group.get(sequence)]
        try:
            value = next(each for each in (*places, self.dataset) if name in each).get(name)
            numbers = np.atleast_1d(np.array(value, float))
        except (StopIteration, TypeError, ValueError):  # absent, or not as the standard has it
            return []
        return numbers.tolist() if np.isfinite(numbers).all() else []

    @property
    def position(self) -> list[float]:
        """The millimetres of its first pixel to the left, posterior and superior."""
        return self._numbers("PlanePositionSequence", "ImagePositionPatient")

    @property
    def directions(self) -> list[float]:
        """That of a row, then that of a column."""
        return self._numbers("PlaneOrientationSequence", "ImageOrientationPatient")

    @property
    def spacing(self) -> list[float]:
        """The millimetres between slices, rows and columns; only the last two, or none."""
        between, thickness, plane = (
            [abs(side) for side in self._numbers("PixelMeasuresSequence", name) if side]
            for name in ("SpacingBetweenSlices", "SliceThickness", "PixelSpacing")
        )
        return (between or thickness)[:1] + plane if len(plane) == 2 else []

    @property
    def rescaling(self) -> tuple[float, float]:
        """The slope and the intercept."""
        if self.dataset.get("ModalityLUTSequence"):
            return 1, 0
        slope = self._numbers("PixelValueTransformationSequence", "RescaleSlope") or [1]
        intercept = self._numbers("PixelValueTransformationSequence", "RescaleIntercept") or [0]
        return slope[0] or 1, intercept[0]

    @property
    def full_range(self) -> Range | None:
        """What its bits can hold, before rescaling; None for floats."""
        if table := self.dataset.get("ModalityLUTSequence"):
            return 0, 2 ** table[0].LUTDescriptor[2] - 1
        if "PixelData" not in self.dataset:
            return None
        count = 2**self.dataset.BitsStored
        return (-count // 2, count // 2 - 1) if self.dataset.PixelRepresentation else (0, count - 1)

    @property
    def window(self) -> Range | None:
        """Black and white among the `values`: the first window, or else all that the bits hold.

        CT and PET are measurements, so they leave it to the one scale of their set.
        """
        kind, modality = self.dataset.PhotometricInterpretation, self.dataset.get("Modality")
        (slope, intercept), full = self.rescaling, self.full_range
        is_grey = kind.startswith("MONOCHROME")
        is_screenshot = (slope, intercept, full) == (1, 0, BYTE)
        if modality in ("CT", "PT") and is_grey and not is_screenshot:
            return None
        centre = self._numbers("FrameVOILUTSequence", "WindowCenter")
        width = self._numbers("FrameVOILUTSequence", "WindowWidth")
        if is_grey and centre and width and width[0] > 0:
            ends = centre[0] + width[0] * np.array([-0.5, 0.5])
            if width[0] > 1 and self.dataset.get("VOILUTFunction") in (None, "", "LINEAR"):
                ends[1] -= 1  # as the standard defines it
            if kind == "MONOCHROME1" and full:
                ends = sum(full) * slope + 2 * intercept - ends
        elif full and kind != "PALETTE COLOR":
            ends = np.array(full) * slope + intercept
        else:
            return None
        return float(ends.min()), float(ends.max())

    def values(self, pydicom: Any, stored: np.ndarray) -> np.ndarray:
        """Its stored pixels rescaled, and with high values white."""
        kind = self.dataset.PhotometricInterpretation
        if kind == "PALETTE COLOR":
            colours = pydicom.pixels.apply_color_lut(stored, self.dataset)[..., :3]
            return (colours >> 8).astype(np.uint8) if colours.dtype == np.uint16 else colours
        if not kind.startswith("MONOCHROME"):
            return stored
        if self.dataset.get("ModalityLUTSequence"):
            stored = pydicom.pixels.apply_modality_lut(stored, self.dataset)
        if kind == "MONOCHROME1":
            stored = sum(self.full_range or (-1,)) - stored
        slope, intercept = self.rescaling
        if (slope, intercept) == (1, 0):
            return stored
        rescaled = stored.astype(np.float64) * slope + intercept
        is_whole = slope % 1 == intercept % 1 == 0 and stored.dtype.kind != "f"
        return rescaled.astype(np.int32 if is_whole else np.float32)
