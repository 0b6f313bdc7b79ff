"""Random changes to a batch of images."""

import torch
import torch.nn.functional as F

from torchcaps.data.warping import warp
from torchcaps.devices import to_device
from torchcaps.errors import TorchcapsError

_KNOTS = 5


def augment(
    images: torch.Tensor,
    *,
    shift: int = 0,
    rotation: float = 0.0,
    scale: float = 0.0,
    shear: float = 0.0,
    elastic: float = 0.0,
    flip: bool = False,
    generator: torch.Generator,
) -> torch.Tensor:
    """Move each image of a batch by its own random amounts, drawn uniformly.

    What comes into view repeats the nearest edge pixel, which suits dark and light backgrounds
    and photographs alike. Shifts and flips copy pixels exactly; the rest interpolates.

    Args:
        images: Floats [B,C,H,W], on any device.
        shift: The most whole pixels to move by, along each axis.
        rotation: The most degrees to turn by, either way.
        scale: Each axis is stretched by a factor between 1 − scale and 1 + scale.
        shear: The most by which a row slides for each row of distance from the centre.
        elastic: Bends the image smoothly, by moving each point of a 5×5 grid by up to this many
            pixels along each axis.
        flip: Whether to mirror half of the images left to right.
        generator: A CPU generator, so that one seed gives the same draws on every device.

    Examples:
        >>> dot = torch.zeros(4, 1, 9, 9)
        >>> dot[..., 4, 4] = 1
        >>> augment(dot, shift=2, generator=torch.Generator()).sum().item()
        4.0
    """
    if images.ndim != 4:
        raise TorchcapsError(f"images must be [B,C,H,W], not {list(images.shape)}")
    amounts = (shift, rotation, scale, shear, elastic)
    if not (all(amount >= 0 for amount in amounts) and shift % 1 == 0 and scale < 1):
        raise TorchcapsError(
            "shift must be a whole number, scale below 1 and no amount negative; got "
            f"shift={shift}, rotation={rotation}, scale={scale}, shear={shear}, elastic={elastic}"
        )
    if len(images) == 0:
        return images
    if flip:
        mirrored = torch.rand(len(images), 1, 1, 1, generator=generator, device="cpu") < 0.5
        images = torch.where(to_device(mirrored, images.device), images.flip(-1), images)
    if rotation or scale or shear or elastic:
        return _warp(images, int(shift), rotation, scale, shear, elastic, generator)
    return _shift(images, int(shift), generator) if shift else images


def _shift(images: torch.Tensor, shift: int, generator: torch.Generator) -> torch.Tensor:
    count, _, height, width = images.shape
    corners = torch.randint(2 * shift + 1, (2, count), generator=generator, device="cpu")
    top, left = to_device(corners, images.device)
    windows = F.pad(images, (shift,) * 4, mode="replicate").unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(count, device=images.device), :, top, left]


def _warp(
    images: torch.Tensor,
    shift: int,
    rotation: float,
    scale: float,
    shear: float,
    elastic: float,
    generator: torch.Generator,
) -> torch.Tensor:
    count, _, height, width = images.shape
    draws = 2 * torch.rand(4, count, generator=generator, device="cpu") - 1
    moves = torch.randint(-shift, shift + 1, (2, count), generator=generator, device="cpu")
    turn, slant, wide, tall, right, down = to_device(torch.cat([draws, moves]), images.device)
    bend = None
    if elastic:
        knots = 2 * torch.rand(count, 2, _KNOTS, _KNOTS, generator=generator, device="cpu") - 1
        bend = to_device(_spread(height).T @ (knots * elastic) @ _spread(width), images.device)
    amounts = {"right": right, "down": down, "rotation": -turn * rotation, "shear": -slant * shear}
    stretch = (1 + wide * scale, 1 + tall * scale)
    return warp(images, **amounts, scale=stretch, bend=bend, cubic=False)


def _spread(size: int) -> torch.Tensor:
    """[knots, size]: cubic interpolation along one axis, far cheaper as a matrix product."""
    units = torch.eye(_KNOTS, device="cpu")[None, :, None]
    return F.interpolate(units, (1, size), mode="bicubic", align_corners=True)[0, :, 0]
