"""Arrays as pictures inside the page."""

import base64
import io
import math

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import colormaps
from matplotlib.colors import to_hex
from numpy.typing import ArrayLike
from PIL import Image

# Orange and blue differ for colour-blind readers too, and add up to white where both draw.
TINTS = np.array([[1.0, 0.55, 0.0], [0.0, 0.45, 1.0]])
_MAX_VALUES = 24_000  # In one picture, which keeps the page small for any input size.


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def picture(image: np.ndarray) -> str:
    """An image [C, H, W] in 0..1."""
    return _png(_viewable(image[None], _MAX_VALUES)[0])


def tinted(images: np.ndarray, first: int = 0) -> str:
    """One or two images [P, C, H, W], each in its own colour, added."""
    tints = TINTS[first : first + len(images)]
    return picture(np.einsum("phw,pc->chw", images.mean(axis=1), tints))


def sheet(grid: np.ndarray, most_values: int) -> str:
    """Pictures [rows, columns, C, H, W] side by side, shrunk to fit in `most_values`."""
    rows, columns = grid.shape[:2]
    cells = _viewable(grid.reshape(-1, *grid.shape[2:]), most_values // (rows * columns))
    return _png(np.block([list(row) for row in np.split(cells, rows)]))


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
    return F.adaptive_avg_pool2d(torch.from_numpy(images), (high, wide)).numpy()


def _png(image: np.ndarray) -> str:
    pixels = np.moveaxis((image.clip(0, 1) * 255).round().astype(np.uint8), 0, -1)
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if len(image) == 1 else pixels).save(file, "PNG")
    return data_url("image/png", file.getvalue())
