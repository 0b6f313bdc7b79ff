"""`fit="content"`: finding the ink in a picture, and framing it as MNIST's digits are."""

import math

import numpy as np
from PIL import Image

_BOX = 20 / 28  # of the frame, which the ink's longer side fills
_STROKE = 2.5  # pixels of the frame, MNIST's usual width
_THIN = 0.7  # of that, below which strokes are thickened
_WORKING_SIDE = 480
_CELLS = 60  # along a side: marks in neighbouring cells are one mark
_FAINTEST = 0.04
_NEIGHBOURS = np.ones((3, 3), bool)


def border(images: np.ndarray) -> np.ndarray:
    """The outermost pixels of [...,H,W], along the last axis."""
    edges = (images[..., 0, :], images[..., -1, :], images[..., 0], images[..., -1])
    return np.concatenate(edges, axis=-1)


def framed_ink(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """The ink of [C,h,w] in 0..1, light on black and centred in [H,W]; all black for a blank."""
    frame = np.zeros((height, width), np.float32)
    shrink = min(1, _WORKING_SIDE / max(pixels.shape[1:]))
    ink = _ink(np.stack([_zoomed(plane, shrink) for plane in pixels]))
    if not ink.any():
        return frame
    ink = ink[_bounds(ink > 0.1)]
    ink = _thickened(ink, _BOX * min(height / ink.shape[0], width / ink.shape[1]))
    ink = _zoomed(ink, _BOX * min(height / ink.shape[0], width / ink.shape[1]))
    corner = np.rint(np.divide(frame.shape, 2) - _centre_of_mass(ink))
    top, left = corner.clip(0, np.subtract(frame.shape, ink.shape)).astype(int)
    frame[top : top + ink.shape[0], left : left + ink.shape[1]] = ink / ink.max()
    return frame


def is_off_centre(grey: np.ndarray) -> bool:
    """Whether [H,W] in 0..1 shows small, faint or off-centre ink on a plain ground."""
    ink = np.abs(grey - np.median(border(grey)))
    peak = ink.max()
    if peak < _FAINTEST or np.quantile(border(ink), 0.9) > peak / 2:
        return False
    marked = ink > peak / 3
    extent = np.divide(ink[_bounds(marked)].shape, ink.shape).max()
    offset = np.abs((_centre_of_mass(ink * marked) + 0.5) / ink.shape - 0.5).max()
    return bool(marked.mean() < 0.25 and (extent < 0.45 or offset > 0.15 or peak < 0.4))


def _zoomed(plane: np.ndarray, zoom: float) -> np.ndarray:
    return _resized(plane, *(max(1, round(side * zoom)) for side in plane.shape))


def _resized(plane: np.ndarray, height: int, width: int) -> np.ndarray:
    image = Image.fromarray(plane.astype(np.float32, copy=False))
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))


def _bounds(marked: np.ndarray) -> tuple[slice, slice]:
    rows, columns = np.flatnonzero(marked.any(axis=1)), np.flatnonzero(marked.any(axis=0))
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def _centre_of_mass(ink: np.ndarray) -> np.ndarray:
    sums = (ink.sum(axis=1), ink.sum(axis=0))
    return np.array([np.average(np.arange(len(each)), weights=each) for each in sums])


def _ink(pixels: np.ndarray) -> np.ndarray:
    """How much each pixel is ink, from 0 to 1, without the paper's grain and without specks."""
    ink = _against_paper(pixels)
    # Not the darkest pixel, which may be a speck: any stroke has at least this many.
    peak = np.sort(ink, axis=None)[-1 - max(ink.shape) // 16]
    paper = ink[ink <= min(np.median(ink), np.median(border(ink)))]
    grain = paper.max() + 6 * paper.std()
    if peak < _FAINTEST or grain > 0.8 * peak:
        return np.zeros_like(ink)
    ink = (ink - grain).clip(0)
    strong = ink > (peak - grain) / 4
    kept = _without_specks(strong)
    return (ink * kept / np.quantile(ink[strong & kept], 0.8)).clip(0, 1)


def _against_paper(pixels: np.ndarray) -> np.ndarray:
    """By how much each pixel is darker than its paper, or lighter if the ink is light."""
    from scipy import ndimage  # slow to import

    difference = pixels - np.median(border(pixels), axis=-1)[:, None, None]
    if np.quantile(np.abs(border(difference)), 0.55) <= 0.02 * np.abs(difference).max():
        return np.abs(difference).max(axis=0)
    # Uneven paper. Strokes stand out to one side of a blurred copy, and shadows to both.
    grey = pixels.mean(axis=0)
    detail = grey - _resized(_zoomed(grey, 16 / max(grey.shape)), *grey.shape)
    dark_ink = 1 - pixels if (detail**3).sum() > 0 else pixels
    # A closing wipes out whatever is dark and narrow, and keeps slopes and the edges of shadows.
    reach = max(grey.shape) // 8 + 1
    padded = np.pad(dark_ink, ((0, 0), (reach, reach), (reach, reach)), mode="edge")
    closed = ndimage.grey_closing(padded, (1, 2 * reach + 1, 2 * reach + 1), mode="nearest")
    return (closed[:, reach:-reach, reach:-reach] - dark_ink).max(axis=0)


def _without_specks(strong: np.ndarray) -> np.ndarray:
    """The surroundings of the large marks, and of the lesser ones close by, like an i's dot."""
    from scipy import ndimage  # slow to import

    cell = math.ceil(max(strong.shape) / _CELLS)
    rows, columns = (np.arange(0, side, cell) for side in strong.shape)
    counts = np.add.reduceat(np.add.reduceat(strong, rows, dtype=int), columns, axis=1)
    numbers, count = ndimage.label(counts > 0, _NEIGHBOURS)
    places = (np.argwhere(numbers == number) for number in range(1, count + 1))
    marks = [(counts[tuple(cells.T)].sum(), cells) for cells in places]
    most, main = max(marks, key=lambda mark: mark[0])
    low, high = main.min(axis=0), main.max(axis=0)
    kept = np.zeros(counts.shape, bool)
    for size, cells in marks:
        gap = np.maximum(low - cells, cells - high).max(axis=1).min()
        if size >= most * (0.04 if gap <= 0.35 * (high - low).max() else 0.3):
            kept[tuple(cells.T)] = True
    kept = ndimage.binary_dilation(kept, _NEIGHBOURS)
    return kept.repeat(cell, axis=0).repeat(cell, axis=1)[: strong.shape[0], : strong.shape[1]]


def _thickened(ink: np.ndarray, zoom: float) -> np.ndarray:
    """The ink, with strokes that are `_STROKE` wide once it is zoomed, if they would be thin."""
    outline = np.hypot(*np.gradient(np.pad(ink, 2))).sum()
    stroke = 2 * ink.sum() / outline * zoom
    if stroke >= _THIN * _STROKE:
        return ink
    if zoom > 1 / 4:  # a step of one pixel would be too coarse
        ink, zoom = _zoomed(ink, 4 * zoom), 1 / 4
    for step in range(round((_STROKE - stroke) / zoom / 2 * 1.1)):
        wide = np.pad(ink, 2)
        across = np.maximum.reduce([wide[:, :-2], wide[:, 1:-1], wide[:, 2:]])
        upright = across if step % 2 else wide[:, 1:-1]  # squares and crosses make a round pen
        ink = np.maximum.reduce([upright[:-2], across[1:-1], upright[2:]])
    return ink
