"""The analyses move images with the warp that training uses."""

from torchcaps.data.warping import warp

__all__ = ["warp"]
