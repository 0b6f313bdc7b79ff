"""Affine changes of images by given amounts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchcaps.ops.precision import at_least_float32

Amount = float | Tensor


def warp(
    images: Tensor,
    *,
    right: Amount = 0.0,
    down: Amount = 0.0,
    rotation: Amount = 0.0,
    scale: Amount = 1.0,
    shear: Amount = 0.0,
) -> Tensor:
    """Scales, shears and turns images [B, C, H, W] about their centre, then shifts them.

    Each amount is a number or a tensor [B]: pixels for `right` and `down`, degrees anticlockwise
    for `rotation`. With `shear`, a row slides right by that much for each row above the centre.
    What comes into view repeats the nearest edge pixel, as in training.
    """
    source = at_least_float32(images)
    count, _, height, width = source.shape

    def each(amount: Amount) -> Tensor:
        return torch.as_tensor(amount).to(source).expand(count)[:, None, None]

    # Where each output pixel comes from, in pixels, so that angles hold on oblong images.
    x = torch.arange(width).to(source) - (width - 1) / 2 - each(right)
    y = torch.arange(height).to(source)[:, None] - (height - 1) / 2 - each(down)
    angle = each(rotation).deg2rad()
    x, y = angle.cos() * x - angle.sin() * y, angle.sin() * x + angle.cos() * y
    x, y = (x + each(shear) * y) / each(scale), y / each(scale)
    grid = torch.stack([2 * x / width, 2 * y / height], dim=-1)
    # Bilinear sampling blurs a turn either way alike, which would pass for a shared direction.
    moved = F.grid_sample(source, grid, "bicubic", padding_mode="border", align_corners=False)
    darkest, brightest = source.flatten(1).aminmax(dim=1)
    return moved.clamp(darkest.view(-1, 1, 1, 1), brightest.view(-1, 1, 1, 1)).to(images.dtype)
