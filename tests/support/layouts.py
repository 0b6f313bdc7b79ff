"""The same few cases, written in every layout."""

import numpy as np
from scipy.io import savemat
from support.datasets import (
    cifar_bytes,
    noise,
    pixel_rows,
    write_class_folders,
    write_idx,
    write_table,
)

IMAGES, LABELS = noise(24, 3, 32, 32), np.arange(24) // 8
GREY, PICTURES = IMAGES[:, 0], IMAGES.transpose(0, 2, 3, 1)


def class_folders(root):
    return write_class_folders(root, PICTURES, LABELS)


def wrapped_folders(root):
    class_folders(root / "archive")
    return root


def split_folders(root):
    for split in ("train", "test"):
        class_folders(root / split)
    return root


def list_of_files(root):
    write_class_folders(root, PICTURES, ["all"] * len(LABELS))
    rows = [[f"all/{index}.png", str(label)] for index, label in enumerate(LABELS)]
    write_table(root / "labels.csv", [["file", "label"], *rows])
    return root


def table_of_pixels(root):
    write_table(root / "digits.csv", pixel_rows(GREY, LABELS))
    return root


def npz(root):
    np.savez(root / "set.npz", x=IMAGES, y=LABELS)
    return root


def idx(root):
    return write_idx(root, GREY, LABELS)


def cifar(root):
    (root / "data_batch_1.bin").write_bytes(cifar_bytes(IMAGES, LABELS))
    (root / "batches.meta.txt").write_text("0\n1\n2\n")
    return root


def affnist(root):
    record = {"image": GREY.reshape(len(GREY), -1).T, "label_int": LABELS[None]}
    savemat(root / "1.mat", {"affNISTdata": record})
    return root


# For each layout, a writer and the images that it writes.
EXAMPLES = {
    "clear_folders": [(class_folders, IMAGES), (split_folders, IMAGES)],
    "any_folders": [(wrapped_folders, IMAGES)],
    "table_of_labels": [(list_of_files, IMAGES)],
    "tables_of_cases": [(table_of_pixels, GREY[:, None])],
    "numpy_arrays": [(npz, IMAGES)],
    "idx_files": [(idx, GREY[:, None])],
    "cifar_batches": [(cifar, IMAGES)],
    "affnist_files": [(affnist, GREY[:, None])],
}
