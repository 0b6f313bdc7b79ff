"""Whatever is written is read back, and whatever is damaged gets an error that names the file."""

import csv
import io
import os
import tempfile
import unicodedata
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.io import savemat
from support.datasets import (
    as_bytes,
    cifar_bytes,
    label_names,
    noise,
    pixel_rows,
    save_picture,
    write_idx,
    write_table,
)

from torchcaps import TorchcapsError
from torchcaps.data import load_data

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("TORCHCAPS_EXAMPLES", "30")),
    suppress_health_check=list(HealthCheck),
)
names = st.text("abzé猫Ж7_-", min_size=1, max_size=5).map(lambda text: f"k{text}")


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@seeded
@given(
    labels=st.lists(st.integers(0, 255), min_size=1, max_size=6),
    size=st.tuples(st.integers(5, 12), st.integers(5, 12)),
    channels=st.integers(1, 4),
    last=st.booleans(),
    kind=st.sampled_from(["idx", "u1", ">i4", "f4", "unit"]),
    order=st.sampled_from("CF"),
)
def test_arrays_round_trip(labels, size, channels, last, kind, order):
    images = noise(len(labels), channels, *size)
    saved = images.transpose(0, 2, 3, 1) if last else images
    with scratch() as folder:
        if kind == "idx":
            write_idx(folder, saved, labels)
        else:
            saved = saved / 255 if kind == "unit" else saved.astype(kind)
            np.savez(folder / "a.npz", x=np.asarray(saved, order=order), y=labels)
        data = load_data(folder)
    assert np.array_equal(as_bytes(data.train), images)
    assert label_names(data) == list(map(str, labels))


@seeded
@given(
    labels=st.lists(names, min_size=1, max_size=5),
    lists_files=st.booleans(),
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from([[], ["My data"], ["Exported, in 2024", "", ""]]),
    headed=st.booleans(),
    reverse=st.booleans(),
    blank=st.integers(0, 6),
)
def test_tables_round_trip(
    labels, lists_files, separator, encoding, ending, quoting, title, headed, reverse, blank
):
    images = noise(len(labels), 4, 4)
    written = [unicodedata.normalize("NFD", label) for label in labels]
    with scratch() as folder:
        rows = pixel_rows(images, written)
        if lists_files:
            files = [save_picture(folder / f"{n}.png", image) for n, image in enumerate(images)]
            rows = [["label", "file"], *([a, b.name] for a, b in zip(written, files, strict=True))]
        rows = [row[::-1] if reverse and headed else row for row in rows[not headed :]]
        rows.insert(blank, [""] * len(rows[0]))
        with (folder / "t.csv").open("w", encoding=encoding, newline="") as file:
            writer = csv.writer(file, delimiter=separator, lineterminator=ending, quoting=quoting)
            writer.writerows([title, *rows] if headed else rows)
        data = load_data(folder / "t.csv")
    assert np.array_equal(as_bytes(data.train)[:, 0], images)
    assert label_names(data) == labels


def write_sample(folder, kind):
    """Write a good source; return it, and the file to damage."""
    images, labels = noise(3, 4, 4), np.array([0, 1, 2])
    path = folder / f"sample.{kind}"
    if kind.startswith("idx"):
        write_idx(folder, images, labels, "sample", zipped=kind == "idx.gz")
        return folder, min(folder.iterdir())
    if kind == "npz":
        np.savez_compressed(path, x=images, y=labels)
    elif kind == "npy":
        np.save(folder / "y.npy", labels)
        np.save(folder / "x.npy", images)
        return folder, folder / "x.npy"
    elif kind == "mat":
        savemat(path, {"affNISTdata": {"image": images.reshape(3, -1).T, "label_int": labels}})
    elif kind == "bin":
        path.write_bytes(cifar_bytes(noise(1, 3, 32, 32), [1]))
    elif kind == "csv":
        write_table(path, pixel_rows(images, labels))
    elif kind == "tsv":
        save_picture(folder / "a.png", images[0])
        write_table(path, [["file", "label", "split"], ["a.png", "x;y", "train"]], "\t")
    else:
        return folder, save_picture(folder / "a" / path.name, Image.fromarray(images[0]))
    return path, path


@pytest.mark.parametrize(
    "kind", ["idx", "idx.gz", "npz", "npy", "mat", "bin", "csv", "tsv", "png", "jpg", "tif"]
)
@seeded
@given(
    changes=st.lists(st.tuples(st.floats(0, 1), st.binary(min_size=1, max_size=2)), max_size=3),
    cut=st.none() | st.floats(0, 1),
)
def test_damage_changes_no_more_than_it_must_or_gives_a_clear_error(kind, changes, cut):
    with scratch() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        source, path = write_sample(folder, kind)
        sound = load_data(source).train.images(slice(None))
        content = io.BytesIO(original := path.read_bytes())
        size = len(content.getvalue())
        for place, new in changes:
            content.seek(int(place * size))
            content.write(new)
        path.write_bytes(content.getvalue()[: None if cut is None else int(cut * size)])
        try:
            data = load_data(source)
        except TorchcapsError as error:
            assert str(folder) in str(error)
        else:
            images = data.for_evaluation()[0].images(slice(None))
            if kind in ("idx.gz", "npz", "png"):  # whose checksums show any damage to the pixels
                assert torch.equal(images, sound)
            elif kind in ("idx", "npy", "bin"):  # where each changed byte is at most one pixel
                assert images.numel() == sound.numel()
                assert (images.flatten() != sound.flatten()).sum() <= 2 * len(changes)
            elif content.getvalue()[: None if cut is None else int(cut * size)] == original:
                assert torch.equal(images, sound)
