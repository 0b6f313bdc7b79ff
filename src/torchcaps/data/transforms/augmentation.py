"""Random changes to a batch of signals, images or volumes."""

import torch
import torch.nn.functional as F

from torchcaps.data.transforms.warping import warp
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
    shift_share: float = 0.0,
    gain: float = 0.0,
    noise: float = 0.0,
    generator: torch.Generator,
) -> torch.Tensor:
    """Change each input of a batch by its own random amounts, drawn uniformly.

    What comes into view repeats the nearest edge value, which suits dark and light backgrounds
    and photographs alike. Shifts and flips copy values exactly; the rest interpolates.

    Args:
        images: Floats [B,C,H,W], signals [B,C,L] or volumes [B,C,D,H,W], on any device.
        shift: The most whole pixels or samples to move by, along each axis.
        rotation: The most degrees to turn by, either way; a volume turns within its slices.
        scale: Each axis is stretched by a factor between 1 − scale and 1 + scale.
        shear: The most by which a row slides for each row of distance from the centre.
        elastic: Bends the image smoothly, by moving each point of a 5×5 grid by up to this many
            pixels along each axis; in a signal, each of 5 moments.
        flip: Whether to mirror half of the inputs along their last axis, left to right.
        shift_share: More `shift`, as a share of a signal's length or of the shorter side.
        gain: All values are multiplied by a factor between 1 − gain and 1 + gain.
        noise: The standard deviation of Gaussian noise that is added to each value. After gain
            and noise, images and volumes that lay in 0..1 are clipped to it; signals never are.
        generator: A CPU generator, so that one seed gives the same draws on every device.

    Examples:
        >>> dot = torch.zeros(4, 1, 9, 9)
        >>> dot[..., 4, 4] = 1
        >>> augment(dot, shift=2, generator=torch.Generator()).sum().item()
        4.0
    """
    dims = images.ndim - 2
    if dims not in (1, 2, 3):
        raise TorchcapsError(
            f"images must be [B,C,H,W], [B,C,L] or [B,C,D,H,W], not {list(images.shape)}"
        )
    amounts = {"shift": shift, "rotation": rotation, "scale": scale, "shear": shear}
    amounts |= {"elastic": elastic, "shift_share": shift_share, "gain": gain, "noise": noise}
    for name, amount in amounts.items():
        limit = 1 if name in ("scale", "shift_share", "gain") else torch.inf
        if not 0 <= amount < limit or (name == "shift" and amount % 1):
            kind = "a whole number" if name == "shift" else f"below {limit}"
            raise TorchcapsError(f"{name} must be {kind} and not negative, not {amount}")
    if dims == 1 and (rotation or shear):
        raise TorchcapsError("rotation and shear do not apply to signals")
    if len(images) == 0:
        return images

    each = (len(images), 1, *(1,) * dims)
    given = images
    if flip:
        mirrored = torch.rand(each, generator=generator, device="cpu") < 0.5
        images = torch.where(to_device(mirrored, images.device), images.flip(-1), images)
    if dims != 2:
        reach = int(shift) + round(shift_share * images.shape[2])
        images = _along_first_axis(images, reach, scale, elastic if dims == 1 else 0, generator)
    if dims != 1:
        planes = images.flatten(1, -3)  # a volume's slices all move alike, as channels do
        reach = int(shift) + round(shift_share * min(images.shape[-2:]))
        if rotation or scale or shear or elastic:
            planes = _warp(planes, reach, rotation, scale, shear, elastic, generator)
        elif reach:
            planes = _shift(planes, reach, generator)
        images = planes.reshape(images.shape)
    if gain:
        factors = 1 + gain * _uniform(generator, *each)
        images = images * to_device(factors.to(images.dtype), images.device)
    if noise:
        draws = torch.randn(images.shape, generator=generator, device="cpu")
        images = images + noise * to_device(draws.to(images.dtype), images.device)
    if dims == 1 or not (gain or noise):
        return images
    low, high = given.flatten(1).aminmax(dim=1)
    return torch.where(((low >= 0) & (high <= 1)).view(each), images.clamp(0, 1), images)


def _uniform(generator: torch.Generator, *shape: int) -> torch.Tensor:
    return 2 * torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 1


def _along_first_axis(
    inputs: torch.Tensor, shift: int, scale: float, elastic: float, generator: torch.Generator
) -> torch.Tensor:
    """Shift, stretch and bend signals in time, or volumes in depth."""
    if not (shift or scale or elastic):
        return inputs
    count, _, length = inputs.shape[:3]
    middle = (length - 1) / 2
    moves = torch.randint(-shift, shift + 1, (count, 1), generator=generator, device="cpu")
    source = torch.arange(length, device="cpu") - middle - moves
    source = source / (1 + scale * _uniform(generator, count, 1)) + middle
    if elastic:
        source += elastic * _uniform(generator, count, _KNOTS) @ _spread(length)
    source = to_device(source.clamp(0, length - 1), inputs.device)
    source = source.view(count, 1, length, *(1,) * (inputs.ndim - 3))
    before, after = (
        inputs.gather(2, index.long().expand_as(inputs)) for index in (source, source.ceil())
    )
    return before.lerp(after, source.frac().to(inputs.dtype))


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
    draws = _uniform(generator, 4, count)
    moves = torch.randint(-shift, shift + 1, (2, count), generator=generator, device="cpu")
    turn, slant, wide, tall, right, down = to_device(torch.cat([draws, moves]), images.device)
    bend = None
    if elastic:
        knots = _uniform(generator, count, 2, _KNOTS, _KNOTS)
        bend = to_device(_spread(height).T @ (knots * elastic) @ _spread(width), images.device)
    amounts = {"right": right, "down": down, "rotation": -turn * rotation, "shear": -slant * shear}
    stretch = (1 + wide * scale, 1 + tall * scale)
    return warp(images, **amounts, scale=stretch, bend=bend, cubic=False)


def _spread(size: int) -> torch.Tensor:
    """[knots, size]: cubic interpolation along one axis, far cheaper as a matrix product."""
    units = torch.eye(_KNOTS, dtype=torch.float32, device="cpu")[None, :, None]
    return F.interpolate(units, (1, size), mode="bicubic", align_corners=True)[0, :, 0]
