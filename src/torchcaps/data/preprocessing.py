"""How an image becomes a model's input: decided once from the training set, saved with the run."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from torchcaps.data import limits
from torchcaps.data.fitting import FITS, border, fit_image
from torchcaps.data.pixels import (
    BYTE,
    Range,
    Shape,
    as_array,
    as_unit,
    extremes,
    image_pixels,
    range_for,
    rescale,
)
from torchcaps.errors import TorchcapsError

_VERSION = 1


@dataclass(frozen=True)
class Preprocessing:
    """The conversion of any picture or array to the input of one model.

    Attributes:
        shape: The model's (channels, height, width).
        fit: How a picture of other proportions is resized: `"stretch"`, `"crop"` to its centre,
            or `"pad"` with the colour of its border.
        pixel_range: The raw values of black and white in training, for arrays and for pictures
            of more than 8 bits. 0..1, 0..255 and 0..65535 stand in for each other.
        background: `"dark"` or `"light"` if nearly all training images have such a border.

    Examples:
        >>> from PIL import Image
        >>> preprocess = Preprocessing((1, 28, 28), background="dark")
        >>> image = preprocess(Image.new("RGB", (640, 480), "white"))
        >>> tuple(image.shape), image.max().item(), preprocess.looks_inverted(image)
        ((1, 28, 28), 1.0, True)
    """

    shape: Shape
    _: KW_ONLY
    fit: str = "stretch"
    pixel_range: Range = BYTE
    background: str | None = None

    def __post_init__(self) -> None:
        shape, scale = self.shape, self.pixel_range
        if not _are_numbers(shape, 3, Integral) or min(shape) < 1:
            raise TorchcapsError(f"shape must be (channels, height, width), not {shape!r}")
        limits.check_pixels("shape", shape)
        if not _are_numbers(scale, 2, Real) or not 0 < scale[1] - scale[0] < math.inf:
            raise TorchcapsError(f"pixel_range must be (low, high), not {scale!r}")
        if self.fit not in FITS:
            raise TorchcapsError(f"fit must be one of {', '.join(FITS)}, not {self.fit!r}")
        if self.background not in ("dark", "light", None):
            raise TorchcapsError(f"background must be dark, light or None, not {self.background!r}")
        object.__setattr__(self, "shape", tuple(map(int, shape)))
        object.__setattr__(self, "pixel_range", tuple(map(float, scale)))

    def __call__(self, image: Any, *, invert: bool = False) -> torch.Tensor:
        """Convert a PIL image, an array or a tensor to float32 [C,H,W] in 0..1.

        With `invert`, light and dark change places.
        """
        pixels, is_8_bit = image_pixels(image, "the image", self.shape)
        return torch.from_numpy(as_unit(convert(self, pixels, is_8_bit, "the image", invert)))

    def looks_inverted(self, image: torch.Tensor) -> bool:
        """Whether a converted image is dark on light for a light-on-dark model, or the reverse."""
        if self.background is None:
            return False
        grey = as_array(image, "the image").mean(axis=-3)
        if self.background == "light":
            grey = 1 - grey
        edge = np.median(border(grey))
        # A photograph of paper may be dim, but its ink is still darker than its border.
        return bool(edge > 0.6 or (edge > 0.3 and edge - grey.min() > 2 * (grey.max() - edge)))

    def to_dict(self) -> dict[str, Any]:
        """The settings as plain JSON values."""
        return {
            "version": _VERSION,
            "shape": list(self.shape),
            "fit": self.fit,
            "pixel_range": list(self.pixel_range),
            "background": self.background,
        }

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Preprocessing":
        """Restore what `to_dict` gave. Settings from a newer version are refused, not ignored."""
        if not isinstance(saved, Mapping) or "shape" not in saved:
            raise TorchcapsError("the saved preprocessing has no shape")
        settings = dict(saved)
        version = settings.pop("version", _VERSION)
        if version != _VERSION or set(settings) - {"shape", "fit", "pixel_range", "background"}:
            raise TorchcapsError(
                f"the saved preprocessing (version {version}: {', '.join(settings)}) "
                "needs a newer torchcaps"
            )
        return cls(**settings)


def _are_numbers(values: object, count: int, kind: type) -> bool:
    return (
        isinstance(values, tuple | list)
        and len(values) == count
        and all(isinstance(value, kind) for value in values)
    )


def convert(
    settings: Preprocessing, pixels: np.ndarray, is_8_bit: bool, where: object, invert: bool = False
) -> np.ndarray:
    """One raw [c,h,w] image as stored for training: bytes, or float32 in 0..1."""
    if not is_8_bit:
        seen = extremes(pixels, where)
        scale = range_for(seen, pixels.dtype, settings.pixel_range, where, alone=True)
        pixels = rescale(pixels[None], scale)[0]
    if invert:
        pixels = (255 if pixels.dtype == np.uint8 else 1) - pixels
    return fit_image(pixels, settings.shape, settings.fit, where)


def common_background(images: np.ndarray) -> str | None:
    """The background that nine in ten of these [N,C,H,W] images share, if any."""
    edges = np.median(border(images.mean(axis=1)), axis=-1)
    if (edges < 0.2).mean() >= 0.9:
        return "dark"
    return "light" if (edges > 0.7).mean() >= 0.9 else None
