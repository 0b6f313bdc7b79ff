"""How data becomes a model's input: decided once from the training set, saved with the run."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, asdict, dataclass, fields
from functools import cached_property
from typing import Any, Literal, Protocol

import numpy as np
import torch

from torchcaps.data import limits
from torchcaps.data.axes import as_array
from torchcaps.data.io.objects import as_sample
from torchcaps.data.request import Request
from torchcaps.data.sample import BYTE, Caveats, Range, Sample
from torchcaps.data.transforms import colour, geometry, intensity
from torchcaps.data.transforms.content import border, is_off_centre
from torchcaps.errors import TorchcapsError
from torchcaps.messages import NOUNS
from torchcaps.settings import Count, Positive, checked

_VERSION = 1
_DRAWING_SIDE = 64
_ONLY_WITH_DIMS = {
    **dict.fromkeys(("mean", "deviation", "channel_names"), (1,)),
    "background": (2,),
    **dict.fromkeys(("pixel_type", "extrapolate", "windows"), (2, 3)),
    **dict.fromkeys(("per_scan", "oriented", "field_of_view"), (3,)),
}


class Step(Protocol):
    """One part of preprocessing, with the settings that were fitted for it."""

    def apply(self, sample: Sample) -> Sample: ...


@dataclass(frozen=True)
class Preprocessing:
    """The conversion of any picture, signal or volume to the input of one model.

    It holds the settings of its `steps`, which were fitted on the training split.

    Attributes:
        shape: The model's (channels, height, width); for signals (channels, length), and for
            volumes (channels, depth, height, width).
        fit: How an input of other proportions is resized: `"stretch"`, `"crop"` to its centre,
            or `"pad"` with the colour of its border. Only `"stretch"` resamples a signal.
            `"content"` finds the ink in a picture, and frames it as MNIST's digits are.
        pixel_range: The raw values of black and white in training, for arrays and for pictures
            of more than 8 bits.
        pixel_type: What those raw values were: "uint8", "integer", "float" or "mixed". Values of
            that type get `pixel_range`; for another type, its own 0..1, 0..255 or 0..65535 may
            stand in.
        extrapolate: Whether values beyond `pixel_range` go on below 0 and above 1, for up to 16
            times the range. CT ends at air and at metal.
        windows: Whether a DICOM file is scaled by its own window or bits, not by `pixel_range`.
        background: `"dark"` or `"light"` if nearly all training images have such a border.
        mean: What is subtracted from each channel of a signal.
        deviation: What each channel of a signal is then divided by.
        channel_names: The headings of the training recordings' channels, if they had any.
        per_scan: Whether each volume is scaled by its own intensities, and not by `pixel_range`.
        oriented: Whether the frames of a DICOM file are turned by their positions, as NIfTI is.
        field_of_view: The millimetres that `shape` spans. A volume that states its spacing is
            resampled and centred in it, whatever the `fit`.
        clip: Whether images and volumes are scaled as above. Otherwise `pixel_range` is applied as
            it is to any numbers, as the estimator needs.

    Examples:
        >>> from PIL import Image
        >>> preprocess = Preprocessing((1, 28, 28), background="dark")
        >>> image = preprocess(Image.new("RGB", (640, 480), "white"))
        >>> tuple(image.shape), image.max().item(), preprocess.looks_inverted(image)
        ((1, 28, 28), 1.0, True)
        >>> Preprocessing((1, 4), fit="pad", mean=(10,), deviation=(2,))([10, 30, 8])
        tensor([[ 0., 10., -1.,  0.]])
    """

    shape: tuple[Count, ...]
    _: KW_ONLY
    fit: str = "stretch"
    pixel_range: Range = BYTE
    pixel_type: Literal["uint8", "integer", "float", "mixed"] | None = None
    extrapolate: bool = False
    windows: bool = False
    background: Literal["dark", "light"] | None = None
    mean: tuple[float, ...] | None = None
    deviation: tuple[Positive, ...] | None = None
    channel_names: tuple[str, ...] = ()
    per_scan: bool = False
    oriented: bool = False
    field_of_view: tuple[Positive, Positive, Positive] | None = None
    clip: bool = True

    def __post_init__(self) -> None:
        for each in fields(self):
            value = checked(each.name, each.type, getattr(self, each.name))
            object.__setattr__(self, each.name, value)
        if self.dims not in NOUNS:
            raise TorchcapsError(f"shape must be channels and 1, 2 or 3 sizes, not {self.shape}")
        limits.check_values("shape", self.shape, self.dims, limits.MAX_INPUT_VALUES)
        if self.pixel_range[0] >= self.pixel_range[1]:
            raise TorchcapsError(f"pixel_range must be (low, high), not {self.pixel_range}")
        fits = ("stretch", "crop", "pad", *["content"] * (self.dims == 2))
        if self.fit not in fits:
            raise TorchcapsError(f"fit must be one of {', '.join(fits)}, not {self.fit!r}")
        for name, dims in _ONLY_WITH_DIMS.items():
            if (value := getattr(self, name)) and self.dims not in dims:
                raise TorchcapsError(f"{name} does not apply to inputs of shape {self.shape}")
            if value and dims == (1,) and len(value) != self.shape[0]:
                raise TorchcapsError(f"{name} needs one entry for each channel, not {value}")

    @property
    def dims(self) -> int:
        """The axes of an input after its channels: 1 for signals, 2 for images, 3 for volumes."""
        return len(self.shape) - 1

    @property
    def spacing(self) -> geometry.Millimetres | None:
        """The millimetres of a voxel along depth, height and width, if the training set had any."""
        if self.field_of_view is None:
            return None
        return tuple(np.divide(self.field_of_view, self.shape[1:]).tolist())

    def steps(self, *, invert: bool = False) -> list[Step]:
        """What is done to each input, in order."""
        count, size = self.shape[0], self.shape[1:]
        negate: list[Step] = [intensity.Negate()] if invert else []
        match = colour.MatchChannels(count, self.channel_names)
        if self.dims == 1 and self.fit != "stretch":
            return [match, self.standardise, *negate, geometry.ResizeSignal(size[0], self.fit)]
        if self.dims == 1 or not self.clip:
            return [match, self.standardise, *negate, geometry.ResizeLinearly(size)]
        shown = colour.AsShown(count, self.oriented)
        if self.dims == 3:
            scale = intensity.ScaleVolume(None if self.per_scan else self.scale)
            return [
                shown,
                match,
                scale,
                *negate,
                geometry.ResizeVolume(size, self.fit, self.spacing),
            ]
        resize: Step = geometry.ResizeImage(self.shape, self.fit)
        if self.fit == "content":
            resize = geometry.FrameInk(self.shape, on_white=self.background == "light")
        colours = colour.MatchColours(count, keeps_colour=self.fit == "content")
        return [shown, self.scale, *negate, colours, resize]

    @property
    def scale(self) -> intensity.ScaleImage:
        """The step that scales an image."""
        return intensity.ScaleImage(
            self.pixel_range, self.pixel_type, self.extrapolate, self.windows
        )

    @property
    def standardise(self) -> intensity.Standardise:
        """The step that scales a signal, or anything else that is not clipped."""
        if self.dims > 1:
            low, high = self.pixel_range
            return intensity.Standardise((low,), (high - low,))
        return intensity.Standardise(self.mean or (0.0,), self.deviation or (1.0,))

    @cached_property
    def _steps(self) -> dict[bool, list[Step]]:
        """By `invert`. Making them anew would take longer than converting a small image."""
        return {invert: self.steps(invert=invert) for invert in (False, True)}

    @cached_property
    def _request(self) -> Request:
        return Request(dims=self.dims, shape=self.shape)

    def apply(self, sample: Sample, *, invert: bool = False) -> Sample:
        """A sample after all the steps. Its values are bytes that stand for 0..1, or float32."""
        for step in self._steps[bool(invert)]:
            sample = step.apply(sample)
        return sample

    def __call__(self, image: Any, *, invert: bool = False) -> torch.Tensor:
        """Convert a PIL image, an array, a tensor or the `Path` of a file to float32 of `shape`.

        Images and volumes have black at 0 and white at 1. With `invert`, light and dark change
        places, and a signal is mirrored about its mean.
        """
        given = as_sample(image, f"the {NOUNS[self.dims]}", self._request)
        sample = self.apply(given, invert=invert)
        if sample.caveats:
            Caveats(sample).warn()
        return torch.from_numpy(intensity.as_unit(sample.values))

    def looks_off_centre(self, image: torch.Tensor) -> bool:
        """Whether a converted image has small or off-centre ink, which `fit="content"` mends."""
        if self.background is None or self.fit == "content":
            return False
        pixels = as_array(image, "the image")
        # `content` makes a small grey drawing, so it is no advice for cells or photographs.
        if max(self.shape) > _DRAWING_SIDE or colour.has_colour(intensity.as_bytes(pixels)):
            return False
        return is_off_centre(pixels.mean(axis=-3))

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
        for name, value in asdict(self).items():
            if name == "background" or self.dims in _ONLY_WITH_DIMS.get(name, NOUNS):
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
