"""Small labelled sets, written in the formats that people keep them in."""

import gzip
import struct

import numpy as np
from PIL import Image

from torchcaps.data import load_data


def noise(count, *shape, seed=0):
    """Random bytes [count, *shape], 8×8 by default."""
    return np.random.default_rng(seed).integers(0, 256, (count, *(shape or (8, 8))), np.uint8)


def waves(count, *channels, length=40, seed=0):
    """Noisy sines [count, *channels, length] with three decimals; odd ones are faster."""
    rng = np.random.default_rng(seed)
    cycles = (1 + 3 * (np.arange(count) % 2)).reshape(-1, *[1] * (len(channels) + 1))
    phase = 2 * np.pi * (cycles * np.arange(length) / length + rng.random((count, *channels, 1)))
    return (np.sin(phase) + rng.normal(0, 0.1, phase.shape)).round(3)


def digits(count, split="train"):
    """Real digits as bytes [count,28,28], and their labels."""
    part = getattr(load_data("mnist-sample"), split)
    return as_bytes(part)[:count, 0], part.labels[:count].numpy()


def as_bytes(split):
    """All images of a split as bytes [N,C,H,W]."""
    return (split.images(slice(None)) * 255).round().byte().numpy()


def label_names(data, split="train"):
    """Each image's class name; for multi-label data, its sorted names joined by `+`."""
    labels = getattr(data, split).labels.numpy()
    if data.multi_label:
        return ["+".join(sorted(np.array(data.class_names)[row])) for row in labels]
    return [data.class_names[label] for label in labels]


def save_picture(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def write_class_folders(root, images, labels, suffix=".png"):
    """Write root/LABEL/INDEX.png for each image."""
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        save_picture(root / str(label) / f"{index}{suffix}", image)
    return root


def idx_bytes(array):
    array = np.asarray(array, np.uint8)
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(folder, images, labels, prefix="train", zipped=True):
    """Write a pair of IDX files, named as MNIST's are."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in (("images-idx3", images), ("labels-idx1", labels)):
        data = gzip.compress(idx_bytes(array), mtime=0) if zipped else idx_bytes(array)
        (folder / f"{prefix}-{name}-ubyte{'.gz' * zipped}").write_bytes(data)
    return folder


def pixel_rows(images, labels):
    """The headings and the rows of a Kaggle table of pixels."""
    headings = ["label", *(f"pixel{n}" for n in range(images[0].size))]
    pairs = zip(labels, images, strict=True)
    return [headings, *([str(label), *map(str, image.ravel())] for label, image in pairs)]


def write_table(path, rows, separator=",", encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(separator.join(row) + "\n" for row in rows), encoding)
    return path


def cifar_bytes(images, labels):
    """A CIFAR-10 batch of images [N,3,32,32]."""
    return np.column_stack(
        [np.asarray(labels, np.uint8), images.reshape(len(images), -1)]
    ).tobytes()
