"""Images, signals and volumes as pictures, with their evidence laid over them."""

import numpy as np
import torch
from PIL import Image, ImageDraw

from torchcaps.analysis.attribution import Evidence, Extent
from torchcaps.models.loss import shrink

MAX_CURVES = 8
# Orange and blue differ for colour-blind readers too.
_FOR, _AGAINST, _INK = (255, 110, 0), (0, 130, 255), (29, 37, 48)
_MAX_CELLS = {1: 128, 2: 28, 3: 16}  # Along an axis; a finer gradient is only speckle to the eye.
_GAP = 4  # Pixels between slices.


def draw(
    image: np.ndarray, width: int, found: Evidence | None = None, row: int = 0, *, tint: bool = True
) -> Image.Image:
    """An input [C, *size] as an RGB picture of at most this width and about that height.

    A signal is drawn as curves, and a volume as three slices through its strongest evidence, or
    else its middle. Without `tint`, the evidence only chooses those slices.
    """
    size = image.shape[1:]
    cells = np.zeros([1 for _ in size]) if found is None else _coarse(found.maps[row])
    extent = tuple((0.0, float(side)) for side in size) if found is None else found.extent
    spans = [(start / side, stop / side) for (start, stop), side in zip(extent, size, strict=True)]
    if len(size) == 1:
        return curves(image, width, cells, tuple(spans))
    if len(size) == 2:
        return _plane(image, width / max(size), cells if tint else 0 * cells, tuple(spans))
    peak = np.unravel_index(cells.argmax(), cells.shape)
    scale, slices = (width - 2 * _GAP) / max(2 * size[2] + size[1], 2 * size[0]), []
    for axis, (start, stop) in enumerate(spans):
        place = size[axis] * (start + (stop - start) * (peak[axis] + 0.5) / cells.shape[axis])
        plane = image.take(int(np.clip(place, 0, size[axis] - 1)), 1 + axis)
        heat = np.moveaxis(cells, axis, 0)[peak[axis]] if tint else np.zeros((1, 1))
        slices.append(_plane(plane, scale, heat, (*spans[:axis], *spans[axis + 1 :])))
    lefts = np.cumsum([0] + [each.width + _GAP for each in slices])
    sheet = Image.new("RGB", (lefts[-1] - _GAP, max(each.height for each in slices)), "white")
    for left, each in zip(lefts, slices, strict=False):
        sheet.paste(each, (left, (sheet.height - each.height) // 2))
    return sheet


def _coarse(values: np.ndarray) -> np.ndarray:
    """A map in few enough cells to be read, scaled into −1..1."""
    size = [min(side, _MAX_CELLS[values.ndim]) for side in values.shape]
    with torch.device("cpu"):
        cells = shrink(torch.from_numpy(np.nan_to_num(values)), size).numpy()
    return cells / (np.abs(cells).max() or 1)


def _spread(cells: np.ndarray, spans: Extent, size: tuple[int, ...]) -> np.ndarray:
    """The cells at every pixel: linear between their centres, and fading beyond the grid."""
    for axis, ((start, stop), side) in enumerate(zip(spans, size, strict=True)):
        count = cells.shape[axis]
        place = ((np.arange(side) + 0.5) / side - start) / (stop - start) * count - 0.5
        place = place.clip(0, count - 1) + place - place.clip(-0.5, count - 0.5)
        weights = (1 - np.abs(place[:, None] - np.arange(count))).clip(min=0)
        cells = np.moveaxis(np.tensordot(weights, cells, (1, axis)), 0, axis)
    return cells


def _tinted(pixels: np.ndarray, heat: np.ndarray) -> Image.Image:
    opacity = 0.7 * np.abs(heat)[..., None]
    colour = np.where(heat[..., None] > 0, _FOR, _AGAINST)
    return Image.fromarray((pixels * (1 - opacity) + colour * opacity).round().astype(np.uint8))


def _plane(image: np.ndarray, scale: float, cells: np.ndarray, spans: Extent) -> Image.Image:
    colours = np.moveaxis(image, 0, -1) if len(image) == 3 else image.mean(axis=0)
    picture = Image.fromarray((colours.clip(0, 1) * 255).round().astype(np.uint8)).convert("RGB")
    high, wide = (max(1, round(side * scale)) for side in image.shape[1:])
    smoothing = Image.Resampling.NEAREST if scale > 4 else Image.Resampling.BICUBIC
    picture = picture.resize((wide, high), smoothing)
    if not cells.any():
        return picture
    pixels = np.asarray(picture, dtype=np.float32)
    # The image's own colours would be taken for evidence.
    faded = 0.3 * pixels + 0.7 * pixels.mean(axis=-1, keepdims=True)
    return _tinted(faded, _spread(cells, spans, (high, wide)))


def curves(
    signal: np.ndarray,
    width: int,
    cells: np.ndarray | None = None,
    spans: Extent = ((0.0, 1.0),),
    *,
    scale_of: np.ndarray | None = None,
) -> Image.Image:
    """Each channel in a lane of its own, drawn at twice the size to smooth the lines.

    A lane spans that channel's values, or those of `scale_of` [C, any].
    """
    channels, cells = signal[:MAX_CURVES], np.zeros(1) if cells is None else cells
    lane = 2 * max(width // (3 * len(channels)), width // 12)
    band = _tinted(np.full(3, 250.0), _spread(cells, spans, (2 * width,))[None])
    picture = band.resize((2 * width, lane * len(channels)))
    pen, x = ImageDraw.Draw(picture), (np.arange(signal.shape[1]) + 0.5) / signal.shape[1]
    for index, values in enumerate(channels):
        span = values if scale_of is None else scale_of[index]
        height = (values - span.min()) / np.ptp(span) if np.ptp(span) else 0 * values + 0.5
        points = np.stack([x * 2 * width, lane * (index + 0.92 - 0.84 * height)], axis=1)
        pen.line(points.ravel().tolist(), _INK, width=2 if width < 400 else 3)
    return picture.reduce(2)
