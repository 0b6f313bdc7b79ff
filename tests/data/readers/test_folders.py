import pytest
from support.datasets import (
    as_bytes,
    label_names,
    noise,
    save_picture,
    write_class_folders,
    write_table,
)

from torchcaps import TorchcapsError, TorchcapsWarning
from torchcaps.data import load_data

IMAGES = noise(3)


def test_classes_are_in_natural_order_in_any_script(tmp_path):
    data = load_data(write_class_folders(tmp_path, noise(5), ["c10", "猫", "C2", "e\u0301", "a b"]))
    assert data.class_names == ("a b", "C2", "c10", "é", "猫")
    assert data.train.name(1) == "C2/2.png"
    assert (as_bytes(data.train)[:, 0] == noise(5)[[4, 2, 0, 3, 1]]).all()


@pytest.mark.parametrize(
    "names",
    [
        ("train", "val", "test"),
        ("TRAIN", "Valid", "Test"),
        ("Training", "validation", "Testing"),
        ("pets/seg_train/seg_train", "pets/val_set", "pets/test-set"),
    ],
)
def test_splits_are_found_and_matched_by_name(tmp_path, names):
    for name, labels in zip(names, ("abc", "bcc", "ccc"), strict=True):
        write_class_folders(tmp_path / name, IMAGES, labels)
    save_picture(tmp_path / "__MACOSX" / "train" / "a" / "0.png", IMAGES[0])
    save_picture(tmp_path / names[0] / ".ipynb_checkpoints" / "0.png", IMAGES[0])
    data = load_data(tmp_path)
    assert data.class_names == ("a", "b", "c")
    assert (data.validation.labels.tolist(), data.test.labels.tolist()) == ([1, 2, 2], [2, 2, 2])


@pytest.mark.parametrize("labels", [["bus", "car", "train"], ["invalid", "valid", "valid"]])
def test_a_class_may_be_named_like_a_split(tmp_path, labels):
    assert label_names(load_data(write_class_folders(tmp_path, IMAGES, labels))) == labels


def test_classes_may_have_inner_folders(tmp_path):
    write_class_folders(tmp_path, IMAGES, ["cat/old", "cat/young", "dog/old"])
    assert label_names(load_data(tmp_path)) == ["cat", "cat", "dog"]


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        ("train/a/notes.txt", "notes.txt"),
        ("train/stray.png", "stray.png"),
        ("train/empty/.DS_Store", "empty"),
        ("test/unlabelled.png", "test"),
        ("test/test/unlabelled.png", "test"),
        ("extra/a/0.png", "extra"),
        ("sizes.csv", "sizes.csv"),
    ],
)
def test_whatever_is_left_out_is_named(tmp_path, extra, named):
    write_class_folders(tmp_path / "train", IMAGES, "aab")
    (tmp_path / extra).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / extra).write_text("x")
    with pytest.warns(TorchcapsWarning, match=f"{named}'"):
        data = load_data(tmp_path)
    assert (data.class_names, len(data.train), data.test) == (("a", "b"), 3, None)


def test_a_table_of_labels_wins_over_folders(tmp_path):
    write_class_folders(tmp_path, IMAGES, ["part1", "part1", "part2"])
    write_table(tmp_path / "labels.csv", [["0.png", "x"], ["2.png", "y"]])
    assert label_names(load_data(tmp_path)) == ["x", "y"]


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        ([".", ".", "."], "images but no labels"),
        (["train", "train", "test"], "images but no labels"),
        (["cat/train", "cat/test", "dog/train"], "splits inside its classes"),
        (["train/a", "val/a", "valid/a"], "several candidates for the validation split"),
        (["train/a", "train/b", "test/c"], "c/2.png has the label 'c'"),
    ],
)
def test_unclear_layouts_are_refused(tmp_path, folders, cause):
    with pytest.raises(TorchcapsError, match=cause):
        load_data(write_class_folders(tmp_path, IMAGES, folders))


@pytest.mark.parametrize(
    ("name", "advice"),
    [("a.zip", "unpack"), ("a.xlsx", "as CSV"), ("a.pkl", "unpickled"), ("data_batch_1", "binary")],
)
def test_other_formats_get_advice(tmp_path, name, advice):
    (tmp_path / name).write_text("x")
    for source in (tmp_path, tmp_path / name):
        with pytest.raises(TorchcapsError, match=advice):
            load_data(source)
