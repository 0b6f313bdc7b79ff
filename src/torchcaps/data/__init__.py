"""Labelled images, signals and volumes from the places and in the forms that people keep them."""

from torchcaps.data.augmentation import augment
from torchcaps.data.listing import find_images
from torchcaps.data.loading import load_data
from torchcaps.data.pictures import read_image
from torchcaps.data.preprocessing import Preprocessing
from torchcaps.data.splits import Data, Draw, Split
from torchcaps.data_options import DataOptions, ReadingOptions

__all__ = [
    "Data",
    "DataOptions",
    "Draw",
    "Preprocessing",
    "ReadingOptions",
    "Split",
    "augment",
    "find_images",
    "load_data",
    "read_image",
]
