"""The analyses move images with the warp that training uses."""

from torch import Tensor

from torchcaps.data.transforms import warping


def warp(images: Tensor, **amounts: warping.Amount) -> Tensor:
    """Also takes a signal, as an image of one row, and a volume, whose slices all move alike."""
    planes = images.unsqueeze(2) if images.dim() == 3 else images.flatten(1, -3)
    return warping.warp(planes, **amounts).reshape(images.shape)  # type: ignore[arg-type]
