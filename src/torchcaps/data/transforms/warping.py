"""Affine changes of images by given amounts."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

Amount = float | Tensor

# Elsewhere, as on Apple GPUs, `grid_sample` may lack border padding and bicubic sampling.
_FULL_SAMPLERS = ("cpu", "cuda")
_SHARPNESS = -0.75  # of torch's cubic filter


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
        if not isinstance(amount, Tensor):
            return source.new_full((count, 1, 1), amount)
        values = amount.to(source.dtype).to(source.device)
        return values.expand(count)[:, None, None]

    # Where each output pixel comes from, in pixels, so that angles hold on oblong images.
    x = torch.arange(width, device=source.device) - (width - 1) / 2 - each(right)
    y = torch.arange(height, device=source.device)[:, None] - (height - 1) / 2 - each(down)
    angle = each(rotation).deg2rad()
    x, y = angle.cos() * x - angle.sin() * y, angle.sin() * x + angle.cos() * y
    x, y = (x + each(shear) * y) / each(wide), y / each(tall)
    if bend is not None:
        x, y = x + bend[:, 0], y + bend[:, 1]
    if source.device.type in _FULL_SAMPLERS:
        grid = torch.stack([x * (2 / width), y * (2 / height)], dim=-1)
        mode = "bicubic" if cubic else "bilinear"
        moved = F.grid_sample(source, grid, mode, padding_mode="border", align_corners=False)
    else:
        moved = (_bicubic if cubic else _bilinear)(
            source, x + (width - 1) / 2, y + (height - 1) / 2
        )
    if cubic:  # which overshoots
        moved = moved.clamp(source.amin((1, 2, 3), True), source.amax((1, 2, 3), True))
    return moved.to(images.dtype)


def _bilinear(images: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The images at the columns and rows [B, H, W], which are held inside the frame."""
    height, width = images.shape[2:]
    x, y = (2 * x.clamp(0, width - 1) + 1) / width, (2 * y.clamp(0, height - 1) + 1) / height
    return F.grid_sample(images, torch.stack([x, y], dim=-1) - 1, align_corners=False)


def _bicubic(images: Tensor, x: Tensor, y: Tensor) -> Tensor:
    def weight(distance: Tensor) -> Tensor:
        d, a = distance.abs(), _SHARPNESS
        return torch.where(d < 1, ((a + 2) * d - a - 3) * d * d + 1, a * (d - 1) * (d - 2) ** 2)

    total = torch.zeros_like(images)
    for across, below in itertools.product(range(-1, 3), repeat=2):
        column, row = x.floor() + across, y.floor() + below
        total += (weight(x - column) * weight(y - row))[:, None] * _bilinear(images, column, row)
    return total
