"""Affine changes of images by given amounts."""

import torch
import torch.nn.functional as F
from torch import Tensor

Amount = float | Tensor


def warp(
    images: Tensor,
    *,
    right: Amount = 0.0,
    down: Amount = 0.0,
    rotation: Amount = 0.0,
    scale: Amount | tuple[Amount, Amount] = 1.0,
    shear: Amount = 0.0,
    bend: Tensor | None = None,
    cubic: bool = True,
) -> Tensor:
    """Scales, shears and turns images [B, C, H, W] about their centre, then shifts them.

    Each amount is a number or a tensor [B]: pixels for `right` and `down`, degrees anticlockwise
    for `rotation`. `scale` may be a pair, for width and height. With `shear`, a row slides right
    by that much for each row above the centre. `bend` [B, 2, H, W] displaces the source of each
    pixel. What comes into view repeats the nearest edge pixel.

    Without `cubic`, sampling is bilinear: faster, but it blurs a turn either way alike, which an
    analysis would take for a shared direction.
    """
    source = images.to(torch.promote_types(images.dtype, torch.float32))
    count, _, height, width = source.shape
    wide, tall = scale if isinstance(scale, tuple) else (scale, scale)

    def each(amount: Amount) -> Tensor:
        values = torch.as_tensor(amount, dtype=source.dtype, device=source.device)
        return values.expand(count)[:, None, None]

    # Where each output pixel comes from, in pixels, so that angles hold on oblong images.
    x = torch.arange(width, device=source.device) - (width - 1) / 2 - each(right)
    y = torch.arange(height, device=source.device)[:, None] - (height - 1) / 2 - each(down)
    angle = each(rotation).deg2rad()
    x, y = angle.cos() * x - angle.sin() * y, angle.sin() * x + angle.cos() * y
    x, y = (x + each(shear) * y) / each(wide), y / each(tall)
    if bend is not None:
        x, y = x + bend[:, 0], y + bend[:, 1]
    grid = torch.stack([x * (2 / width), y * (2 / height)], dim=-1)
    mode = "bicubic" if cubic else "bilinear"
    moved = F.grid_sample(source, grid, mode, padding_mode="border", align_corners=False)
    if cubic:  # which overshoots
        moved = moved.clamp(source.amin((1, 2, 3), True), source.amax((1, 2, 3), True))
    return moved.to(images.dtype)
