"""Channels: their number, their names, colour and transparency."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from torchcaps.data.sample import Sample
from torchcaps.data.transforms.intensity import as_bytes, reach
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list

_TINT = 8  # levels by which lossy formats may colour a grey picture
_FURTHER_BANDS = "further pages, or a band that is marked as transparency, are not used as channels"


@dataclass(frozen=True)
class AsShown:
    """Takes what a viewer shows of a file, for a model that was trained on no more than that.

    Attributes:
        count: The model's channels.
        oriented: Whether its DICOM volumes were turned by their positions.
    """

    count: int
    oriented: bool

    def apply(self, sample: Sample) -> Sample:
        if sample.shown is None:
            return sample
        is_turned = len(sample.shown) == len(sample.values)
        is_whole = self.oriented if is_turned else len(sample.values) == self.count
        return sample if is_whole else as_shown(sample)


def as_shown(sample: Sample) -> Sample:
    """A sample with what a viewer shows for its values."""
    if sample.shown is None:
        return sample
    shown = replace(sample, values=sample.shown, shown=None)
    return shown.with_caveat(_FURTHER_BANDS) if has_further_bands(sample) else shown


def has_further_bands(sample: Sample) -> bool:
    """Whether it holds more than a viewer shows. Transparency that hides nothing is not more."""
    if sample.shown is None or len(sample.shown) == len(sample.values):
        return False
    last = sample.values[-1]
    return bool((last != (np.iinfo(last.dtype).max if last.dtype.kind in "iu" else 1)).any())


@dataclass(frozen=True)
class MatchChannels:
    """Refuses a signal or a volume with other channels than those of training."""

    count: int
    names: tuple[str, ...] = ()

    def apply(self, sample: Sample) -> Sample:
        _check_count(len(sample.values), self.count, sample.name)
        names = sample.channel_names
        if not (names and self.names) or names == self.names:
            return sample
        expected = format_list(self.names, 12)
        if any(
            one != due and one in self.names for one, due in zip(names, self.names, strict=True)
        ):
            raise TorchcapsError(
                f"{sample.name} has its channels in the order {format_list(names, 12)}, "
                f"but earlier recordings have {expected}"
            )
        return sample.with_caveat(f"channels under other headings are taken for {expected}")


@dataclass(frozen=True)
class MatchColours:
    """Makes an image opaque, and grey for a grey model. Resizing repeats grey for a colour one.

    Attributes:
        keeps_colour: Whether colour stays in any case, for a later step that finds ink by it.
    """

    count: int
    keeps_colour: bool = False

    def apply(self, sample: Sample) -> Sample:
        pixels = sample.values
        if len(pixels) in (2, 4) and self.count in (1, 3):
            pixels = opaque(as_bytes(pixels))
        if not self.keeps_colour:
            if (len(pixels), self.count) == (3, 1):
                pixels = _luma(pixels)
            if (len(pixels), self.count) != (1, 3):
                _check_count(len(pixels), self.count, sample.name)
        return sample if pixels is sample.values else replace(sample, values=pixels)


def _check_count(found: int, count: int, name: str) -> None:
    if found != count:
        raise TorchcapsError(f"{name} has {found} channels, but {count} are needed")


def has_colour(pixels: np.ndarray) -> bool:
    """Whether an 8-bit picture [C,H,W] is more than grey, however it was saved."""
    return len(pixels) > 1 and bool((pixels.max(axis=0) - pixels.min(axis=0)).max() > _TINT)


def opaque(pixels: np.ndarray, white: int = 65535) -> np.ndarray:
    """[C,H,W] of bytes, or of words up to `white`, without its last band, if that is transparency.

    A light drawing is put on black and a dark one on white, so that neither vanishes.
    """
    if len(pixels) not in (2, 4):
        return pixels
    if pixels.dtype != np.uint8:
        colours, alpha = pixels[:-1], pixels[-1] / white
        level = 0 if (colours.mean(axis=0) * alpha).sum() > white // 2 * alpha.sum() else white
        return np.rint(colours * alpha + level * (1 - alpha)).astype(np.uint16)
    image = Image.fromarray(pixels.transpose(1, 2, 0)).convert("RGBA")
    grey = np.asarray(image.convert("L"), np.uint16)
    is_light = (grey * pixels[-1]).sum() > 127 * int(pixels[-1].sum())
    backdrop = Image.new("RGBA", image.size, "black" if is_light else "white")
    return np.asarray(Image.alpha_composite(backdrop, image)).transpose(2, 0, 1)[: len(pixels) - 1]


def _luma(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return np.asarray(Image.fromarray(pixels.transpose(1, 2, 0)).convert("L"))[None]
    red, green, blue = pixels
    return (0.299 * red + 0.587 * green + 0.114 * blue).clip(*reach(pixels))[None]
