"""Labelled images, signals and volumes from the places and in the forms that people keep them."""

from torchcaps.data.dataset import Data, Draw, Split
from torchcaps.data.io.finding import find_images
from torchcaps.data.io.formats import register_format
from torchcaps.data.io.objects import read_image
from torchcaps.data.loading import load_data
from torchcaps.data.preprocessing import Preprocessing
from torchcaps.data.sample import Sample
from torchcaps.data.transforms.augmentation import augment
from torchcaps.data_options import DataOptions, ReadingOptions

__all__ = [
    "Data",
    "DataOptions",
    "Draw",
    "Preprocessing",
    "ReadingOptions",
    "Sample",
    "Split",
    "augment",
    "find_images",
    "load_data",
    "read_image",
    "register_format",
]
