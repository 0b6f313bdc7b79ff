"""How data becomes a model's input: decided once from the training set, saved with the run."""

import math
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchcaps.data import limits, signals, volumes
from torchcaps.data.content import border, is_adrift
from torchcaps.data.fitting import FITS, fit_image
from torchcaps.data.pixels import (
    BYTE,
    UNIT,
    Range,
    Shape,
    as_array,
    as_unit,
    channels_first,
    check_numeric,
    extremes,
    image_pixels,
    range_for,
    rescale,
)
from torchcaps.errors import TorchcapsError

_VERSION = 1
_ONLY_WITH_DIMS = {"background": 2, "mean": 1, "deviation": 1, "channel_names": 1, "per_scan": 3}


@dataclass(frozen=True)
class Preprocessing:
    """The conversion of any picture, signal or volume to the input of one model.

    Attributes:
        shape: The model's (channels, height, width); for signals (channels, length), and for
            volumes (channels, depth, height, width).
        fit: How an input of other proportions is resized: `"stretch"`, `"crop"` to its centre,
            or `"pad"` with the colour of its border. Only `"stretch"` resamples a signal.
            `"content"` finds the ink in a picture, and frames it as MNIST's digits are.
        pixel_range: The raw values of black and white in training, for arrays and for pictures
            of more than 8 bits. 0..1, 0..255 and 0..65535 stand in for each other.
        background: `"dark"` or `"light"` if nearly all training images have such a border.
        mean: What is subtracted from each channel of a signal.
        deviation: What each channel of a signal is then divided by.
        channel_names: The headings of the training recordings' channels, if they had any.
        per_scan: Whether each volume is scaled by its own intensities, and not by `pixel_range`.

    Examples:
        >>> from PIL import Image
        >>> preprocess = Preprocessing((1, 28, 28), background="dark")
        >>> image = preprocess(Image.new("RGB", (640, 480), "white"))
        >>> tuple(image.shape), image.max().item(), preprocess.looks_inverted(image)
        ((1, 28, 28), 1.0, True)
        >>> Preprocessing((1, 4), fit="pad", mean=(10,), deviation=(2,))([10, 30, 8])
        tensor([[ 0., 10., -1.,  0.]])
    """

    shape: Shape
    _: KW_ONLY
    fit: str = "stretch"
    pixel_range: Range = BYTE
    background: str | None = None
    mean: tuple[float, ...] | None = None
    deviation: tuple[float, ...] | None = None
    channel_names: tuple[str, ...] = ()
    per_scan: bool = False

    def __post_init__(self) -> None:
        shape, scale = self.shape, self.pixel_range
        if not any(_are_all(shape, count, Integral) for count in (2, 3, 4)) or min(shape) < 1:
            raise TorchcapsError(f"shape must be channels and then 1, 2 or 3 sizes, not {shape!r}")
        limits.check_values("shape", shape, self.dims, limits.MAX_INPUT_VALUES)
        if not _are_all(scale, 2, Real) or not 0 < scale[1] - scale[0] < math.inf:
            raise TorchcapsError(f"pixel_range must be (low, high), not {scale!r}")
        fits = FITS if self.dims == 2 else FITS[:-1]
        if self.fit not in fits:
            raise TorchcapsError(f"fit must be one of {', '.join(fits)}, not {self.fit!r}")
        if self.background not in ("dark", "light", None):
            raise TorchcapsError(f"background must be dark, light or None, not {self.background!r}")
        for name, dims in _ONLY_WITH_DIMS.items():
            if getattr(self, name) and dims != self.dims:
                raise TorchcapsError(f"{name} does not apply to inputs of shape {tuple(shape)}")
        for name, least in (("mean", -math.inf), ("deviation", 0)):
            if (values := getattr(self, name)) is not None:
                if not _are_all(values, shape[0], Real) or not all(
                    least < value < math.inf for value in values
                ):
                    raise TorchcapsError(
                        f"{name} needs a number above {least} for each channel, not {values!r}"
                    )
                object.__setattr__(self, name, tuple(map(float, values)))
        if (names := self.channel_names) and not _are_all(names, shape[0], str):
            raise TorchcapsError(f"channel_names needs a name for each channel, not {names!r}")
        object.__setattr__(self, "channel_names", tuple(names or ()))
        object.__setattr__(self, "shape", tuple(map(int, shape)))
        object.__setattr__(self, "pixel_range", tuple(map(float, scale)))

    @property
    def dims(self) -> int:
        """The axes of an input after its channels: 1 for signals, 2 for images, 3 for volumes."""
        return len(self.shape) - 1

    def __call__(self, image: Any, *, invert: bool = False) -> torch.Tensor:
        """Convert a PIL image, an array, a tensor or the `Path` of a file to float32 of `shape`.

        Images and volumes come out in 0..1. With `invert`, light and dark change places, and a
        signal is mirrored about its mean.
        """
        where = ("the signal", "the image", "the volume")[self.dims - 1]
        pixels, is_8_bit = input_values(
            image, where, self.dims, self.shape, channel_names=self.channel_names
        )
        return torch.from_numpy(as_unit(convert(self, pixels, is_8_bit, where, invert)))

    def _looks_adrift(self, image: torch.Tensor) -> bool:
        """Whether a converted image has small or off-centre ink, which `fit="content"` mends."""
        if self.background is None or self.fit == "content":
            return False
        return is_adrift(as_array(image, "the image").mean(axis=-3))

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
        saved: dict[str, Any] = {"version": _VERSION}
        for name, value in vars(self).items():
            if name == "background" or _ONLY_WITH_DIMS.get(name, self.dims) == self.dims:
                saved[name] = list(value) if isinstance(value, tuple) else value
        return saved

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Preprocessing":
        """Restore what `to_dict` gave. Settings from a newer version are refused, not ignored."""
        if not isinstance(saved, Mapping) or "shape" not in saved:
            raise TorchcapsError("the saved preprocessing has no shape")
        settings = dict(saved)
        version = settings.pop("version", _VERSION)
        if version != _VERSION or set(settings) - {field.name for field in fields(cls)}:
            raise TorchcapsError(
                f"the saved preprocessing (version {version}: {', '.join(settings)}) "
                "needs a newer torchcaps"
            )
        return cls(**settings)


def _are_all(values: object, count: int, kind: type) -> bool:
    return (
        isinstance(values, tuple | list)
        and len(values) == count
        and all(isinstance(value, kind) for value in values)
    )


def arranged(
    batch: np.ndarray, where: object, dims: int, expected: Shape | None, last: bool | None
) -> np.ndarray:
    """View a batch of signals, images or volumes with its channels first."""
    if dims == 2:
        return channels_first(batch, where, expected, last)
    arrange = signals.as_signals if dims == 1 else volumes.as_volumes
    return arrange(batch, where, expected[0] if expected else None, last)


def input_values(
    given: Any,
    where: object,
    dims: int,
    expected: Shape | None,
    last: bool | None = None,
    channel_names: tuple[str, ...] = (),
) -> tuple[np.ndarray, bool]:
    """One input with its channels first, and whether it is an 8-bit picture."""
    if dims == 2:
        return image_pixels(given, where, expected, last)
    if isinstance(given, os.PathLike):
        from torchcaps.data.readers.single import FileReader  # the readers import this module

        return FileReader(dims, expected, last, channel_names)(Path(given))
    array = as_array(given, where)
    check_numeric(array.dtype, where)
    limits.check_values(where, array.shape, dims)
    return arranged(array[None], where, dims, expected, last)[0], False


def convert(
    settings: Preprocessing, pixels: np.ndarray, is_8_bit: bool, where: object, invert: bool = False
) -> np.ndarray:
    """One raw input, channels first, as stored for training: bytes for 0..1, or float32."""
    if settings.dims != 2 and len(pixels) != settings.shape[0]:
        raise TorchcapsError(
            f"{where} has {len(pixels)} channels, but {settings.shape[0]} are needed"
        )
    if settings.dims == 1:
        signal = signals.without_padding(pixels, where).T.astype(np.float64)
        signal = ((signal - (settings.mean or 0)) / (settings.deviation or 1)).T.astype(np.float32)
        return signals.fit_signal(
            -signal if invert else signal, settings.shape[1], settings.fit, where
        )
    if settings.dims == 3:
        volume = volumes.scaled(pixels, None if settings.per_scan else settings.pixel_range, where)
        volume = volumes.fit_volume(
            1 - volume if invert else volume, settings.shape[1:], settings.fit
        )
        return rescale(volume[None], UNIT)[0]
    if not is_8_bit:
        seen = extremes(pixels, where)
        scale = range_for(seen, pixels.dtype, settings.pixel_range, where, alone=True)
        pixels = rescale(pixels[None], scale)[0]
    if invert:
        pixels = (255 if pixels.dtype == np.uint8 else 1) - pixels
    return fit_image(pixels, settings.shape, settings.fit, where, settings.background)


def common_background(images: np.ndarray) -> str | None:
    """The background that nine in ten of these [N,C,H,W] images share, if any."""
    edges = np.median(border(images.mean(axis=1)), axis=-1)
    if (edges < 0.2).mean() >= 0.9:
        return "dark"
    return "light" if (edges > 0.7).mean() >= 0.9 else None
