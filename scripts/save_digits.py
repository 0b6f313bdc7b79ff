"""Saves the first test image of each digit in mnist-sample as a PNG file, to try `predict` on."""

import argparse
from pathlib import Path

from PIL import Image

from torchcaps.data import load_data

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
folder = parser.parse_args().folder
folder.mkdir(parents=True, exist_ok=True)

data = load_data("mnist-sample")
for label, name in enumerate(data.class_names):
    image = data.test.images((data.test.labels == label).nonzero()[0])
    Image.fromarray((image[0, 0] * 255).round().byte().numpy()).save(folder / f"digit-{name}.png")
