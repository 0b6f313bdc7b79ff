"""Arrays as pictures inside the page."""

import base64
import io
import math

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.colors import to_hex
from numpy.typing import ArrayLike
from PIL import Image

from torchcaps.analysis.attribution import Evidence
from torchcaps.analysis.drawing import curves, draw
from torchcaps.models.loss import shrink

# Orange and blue differ for colour-blind readers too, and add up to white where both draw.
TINTS = np.array([[1.0, 0.55, 0.0], [0.0, 0.45, 1.0]])
SMALL_SIDE = 64  # Up to here an image is shown with its pixels, and several to a row.
_WIDTHS = {1: 720, 2: 384, 3: 640}  # By the number of axes. These keep the page small.
_CELL_WIDTH = 144


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def picture(
    image: np.ndarray, found: Evidence | None = None, row: int = 0, *, tint: bool = True
) -> str:
    """An image, a signal or a volume [C, *size], with a row of some evidence; see `draw`."""
    dims, side = image.ndim - 1, max(image.shape[1:])
    width = _WIDTHS[dims]
    if dims == 2 and side <= SMALL_SIDE:
        if found is None:
            return _png(_viewable(image[None], image.size)[0])
        width = side * math.ceil(width / 2 / side)
    return _encoded(draw(image, width, found, row, tint=tint), "PNG" if dims == 1 else "JPEG")


def thumbnail(image: np.ndarray) -> str:
    """The same as one cell of a `sheet`."""
    return _png(_viewable(_planes(image[None]), _CELL_WIDTH**2)[0])


def aspect(shape: tuple[int, ...]) -> float:
    """The width over the height of a `thumbnail` of this shape."""
    high, wide = _planes(np.zeros((1, *shape), np.float32)).shape[2:]
    return wide / high


def tinted(images: np.ndarray, first: int = 0) -> str:
    """One or two images [P, C, H, W], each in its own colour, added."""
    tints = TINTS[first : first + len(images)]
    return picture(np.einsum("phw,pc->chw", images.mean(axis=1), tints))


def sheet(grid: np.ndarray, most_values: int) -> str:
    """Pictures [rows, columns, C, *size] side by side, shrunk to fit in `most_values`."""
    rows, columns = grid.shape[:2]
    cells = _viewable(_planes(grid.reshape(-1, *grid.shape[2:])), most_values // (rows * columns))
    return _png(np.block([list(row) for row in np.split(cells, rows)]))


def _planes(images: np.ndarray) -> np.ndarray:
    """Inputs [B, C, *size] as images: signals as curves on one scale, volumes' middle slices."""
    if images.ndim == 3:
        every = images.swapaxes(0, 1).reshape(images.shape[1], -1)
        drawn = [curves(each, _CELL_WIDTH, scale_of=every).convert("L") for each in images]
        return np.stack([np.asarray(each) for each in drawn])[:, None] / np.float32(255)
    return images if images.ndim == 4 else images[:, :, images.shape[2] // 2]


def heat(values: ArrayLike, centre: float, reach: float) -> str:
    """A map [H, W]: white at `centre`, and fully red or blue `reach` above or below it."""
    return _png(np.moveaxis(_diverging(values, centre, reach), -1, 0))


def heat_colour(value: float, centre: float, reach: float) -> str:
    """The colour that `heat` gives one value."""
    return to_hex(tuple(_diverging(value, centre, reach)))


def _diverging(values: ArrayLike, centre: float, reach: float) -> np.ndarray:
    signed = np.nan_to_num((np.array(values, dtype=np.float64) - centre) / reach).clip(-1, 1)
    return np.asarray(colormaps["RdBu_r"](0.5 + 0.45 * signed))[..., :3]


def _viewable(images: np.ndarray, most_values: int) -> np.ndarray:
    """Images [B, C, H, W] as grey or RGB, of at most this many values each."""
    if images.shape[1] != 3:
        images = images.mean(axis=1, keepdims=True)
    scale = math.sqrt(most_values / math.prod(images.shape[1:]))
    if scale >= 1:
        return images
    high, wide = (max(1, int(side * scale)) for side in images.shape[2:])
    return shrink(torch.from_numpy(images), (high, wide)).numpy()


def _png(image: np.ndarray) -> str:
    pixels = np.moveaxis((image.clip(0, 1) * 255).round().astype(np.uint8), 0, -1)
    return _encoded(Image.fromarray(pixels[..., 0] if len(image) == 1 else pixels), "PNG")


def _encoded(image: Image.Image, kind: str) -> str:
    file = io.BytesIO()
    image.save(file, kind, quality=85)
    return data_url(f"image/{kind.lower()}", file.getvalue())
