"""Nothing is dropped or reinterpreted without a word."""

import numpy as np
import pytest
from PIL import Image
from support.datasets import (
    as_bytes,
    label_names,
    noise,
    pixel_rows,
    save_picture,
    write_class_folders,
    write_idx,
    write_table,
)

from torchcaps import TorchcapsError, TorchcapsWarning
from torchcaps.data import load_data

IMAGES = noise(4, 4, 4)


def table(root, *columns, name="t.csv"):
    """A list of the pictures root/p/0.png to 3.png, with these further columns."""
    write_class_folders(root, IMAGES, "pppp")
    files = ["file", *(f"p/{n}.png" for n in range(4))]
    return write_table(root / name, zip(files, *columns, strict=True), "\t")


def only_warning(match, *arguments, **options):
    with pytest.warns(TorchcapsWarning, match=match) as caught:
        data = load_data(*arguments, **options)
    assert len(caught) == 1
    return data


def test_a_table_of_ids_beside_folders(tmp_path):
    write_class_folders(tmp_path, IMAGES, ["part_1", "part_1", "part_2", "part_2"])
    rows = [["image_id", "dx", "age"], *([str(n), "xy"[n % 2], "50"] for n in range(4))]
    write_table(tmp_path / "metadata.csv", rows)
    data = load_data(tmp_path, label_column="dx")
    assert label_names(data) == list("xyxy")
    assert data.summary == (
        "metadata.csv: images from 'image_id', labels from 'dx'.",
        "metadata.csv: columns not used: 'age'.",
    )
    with pytest.raises(TorchcapsError, match=r"metadata\.csv: give label_column, such as 'dx'"):
        load_data(tmp_path)
    with pytest.raises(TorchcapsError, match="no single column 'dz'; it has 'image_id'"):
        load_data(tmp_path, label_column="dz")


@pytest.mark.parametrize(
    "option",
    [
        {"label_column": "dx"},
        {"split_column": "fold"},
        {"group_column": "who"},
        {"group_folders": True},
        {"channels_last": False},
        {"pixel_range": (0, 4095)},
    ],
)
def test_an_option_that_cannot_apply_is_an_error(tmp_path, option):
    (name,) = option
    data = load_data(write_class_folders(tmp_path, IMAGES, "abab"))
    for source in (tmp_path, data):
        with pytest.raises(TorchcapsError, match=f"{name} does not apply"):
            load_data(source, **option)
    if name != "pixel_range":  # a run's options may be for other data
        run = {"class_names": data.class_names, "preprocessing": data.preprocessing}
        assert load_data(tmp_path, **option, **run).ignored_options == (name,)


@pytest.mark.parametrize(
    ("column", "held_out"),
    [
        (["is_valid", "False", "False", "True", "TRUE"], "validation"),
        (["held", "0", "0.0", "1", "1"], "validation"),
        (["isTest", "no", "", "yes", "x"], "test"),
        (["is_training_image", "1", "1", "0", "0"], "test"),
        (["part", "Train", "training", "val", "Valid"], "validation"),
    ],
)
def test_a_named_column_of_splits(tmp_path, column, held_out):
    path = table(tmp_path, ["label", *"abab"], column)
    assert f"t.csv: columns not used: {column[0]!r}." in load_data(path).summary
    data = load_data(path, split_column=column[0])
    assert (as_bytes(data.train)[:, 0] == IMAGES[:2]).all()
    assert (as_bytes(getattr(data, held_out))[:, 0] == IMAGES[2:]).all()


@pytest.mark.parametrize(
    ("column", "cause"),
    [(["fold", *"0122"], "row 4.*not '2'"), (["train_test", *"0011"], "leaves open")],
)
def test_unclear_splits_are_refused(tmp_path, column, cause):
    with pytest.raises(TorchcapsError, match=cause):
        load_data(table(tmp_path, ["label", *"abab"], column), split_column=column[0])


def test_a_runs_columns_may_be_missing_except_for_its_labels(tmp_path):
    path = table(tmp_path, ["label", *"abab"])
    run = {"class_names": ["a", "b"], "preprocessing": load_data(path).preprocessing}
    data = load_data(path, split_column="is_valid", group_column="who", **run)
    assert (len(data.train), data.ignored_options) == (4, ("split_column", "group_column"))
    with pytest.raises(TorchcapsError, match="no single column 'checked'"):
        load_data(path, label_column="checked", **run)


@pytest.mark.parametrize(
    "cell", ['{"choices": ["a", "b"]}', '["b", "a"]', "('a', 'b')", "{'a', 'b'}", "['a' 'b']"]
)
def test_a_list_among_plain_cells(tmp_path, cell):
    data = load_data(table(tmp_path, ["label", "a", "b", cell, "a"]))
    assert (data.class_names, label_names(data)) == (("a", "b"), ["a", "b", "a+b", "a"])


def test_lists_of_one_label_in_every_split(tmp_path):
    splits = ["split", "train", "train", "test", "test"]
    data = load_data(table(tmp_path, ["label", *["['a']", "['b']"] * 2], splits))
    assert label_names(data) == label_names(data, "test") == ["a", "b"]


@pytest.mark.parametrize("cell", ['[{"x": 1, "labels": ["a"]}]', '{"a": true}', '[["a", "b"]]'])
def test_other_json_is_refused(tmp_path, cell):
    with pytest.raises(TorchcapsError, match=r"row 4: the cell .* is JSON"):
        load_data(table(tmp_path, ["label", "a", "b", cell, "a"]))


def test_merged_spellings_are_listed(tmp_path):
    path = table(tmp_path, ["label", "250", "250.0", "250.00", "3.0"])
    assert only_warning("'250', '250.0', '250.00'$", path).class_names == ("3", "250")
    path = table(tmp_path, ["label", "1;2", "1.0;3", "2", "3"])
    assert only_warning("'1', '1.0'$", path).class_names == ("1", "2", "3")
    folders = write_class_folders(tmp_path / "f", IMAGES, ["a", "a ", "b", "b"])
    assert only_warning("'a', 'a '", folders).class_names == ("a", "b")


@pytest.mark.parametrize(
    "classes",
    [("bus", "car", "freight train"), ("beaker", "test tube"), ("ant", "test tube", "toy train")],
)
def test_a_class_with_subfolders_may_mention_a_split(tmp_path, classes):
    write_class_folders(
        tmp_path, noise(2 * len(classes)), [f"{c}/cam{n}" for c in classes for n in "01"]
    )
    assert load_data(tmp_path).class_names == classes


def test_a_class_called_train_with_subfolders(tmp_path):
    write_class_folders(tmp_path, IMAGES[:3], ["bus/cam", "car/cam", "train/cam"])
    data = only_warning("'train' is taken for a class", tmp_path)
    assert data.class_names == load_data(tmp_path, group_folders=True).class_names
    assert data.class_names == ("bus", "car", "train")


@pytest.mark.parametrize(
    ("link", "target"),
    [("test", "gone"), ("train/c", "gone"), ("train/c", "c"), ("train/a/more", "gone")],
)
def test_a_link_that_leads_nowhere_is_named(tmp_path, link, target):
    write_class_folders(tmp_path / "train", IMAGES, "abab")
    (tmp_path / link).symlink_to(target)
    assert len(only_warning(f"links.*{link}'", tmp_path).train) == 4


@pytest.mark.parametrize("form", ["{}", "[{}]"])
def test_pixels_in_one_cell(tmp_path, form):
    cells = [form.format(" ".join(map(str, image.ravel()))) for image in IMAGES]
    usage = ["Training", "Training", "PublicTest", "PrivateTest"]
    rows = [["emotion", "pixels", "Usage"], *zip("0110", cells, usage, strict=True)]
    data = load_data(write_table(tmp_path / "faces.csv", rows))
    found = [as_bytes(split)[:, 0] for split in (data.train, data.validation, data.test)]
    assert list(map(len, found)) == [2, 1, 1] and (np.concatenate(found) == IMAGES).all()
    with pytest.raises(TorchcapsError, match="row 6 has 3 pixels, but the others have 16"):
        load_data(write_table(tmp_path / "faces.csv", [*rows, ["0", "1 2 3", "Training"]]))


@pytest.mark.parametrize("within", ["", "train"])
def test_a_table_of_ids_that_repeats_the_folders(tmp_path, within):
    write_class_folders(tmp_path / within, IMAGES, "aabb")
    write_table(tmp_path / "labels.csv", [["id", "label"], ["3", "b"], ["0", "a"]])
    assert label_names(only_warning(r"labels\.csv", tmp_path)) == list("aabb")
    assert label_names(load_data(tmp_path, label_column="label")) == list("ba")


def test_unlabelled_test_images_are_left_out(tmp_path):
    paths = ["train/a/images", "train/b/images", "val/images", "test/images"]
    data = only_warning(
        "left out: 'test', 'val'", write_class_folders(tmp_path / "f", IMAGES, paths)
    )
    assert (data.class_names, data.validation, data.test) == (("a", "b"), None, None)
    splits = ["split", "train", "train", "test", "test"]
    assert (
        only_warning("no labels", table(tmp_path, ["label", "a", "b", "", ""], splits)).test is None
    )
    folder = write_idx(write_idx(tmp_path / "i", IMAGES, [0, 1, 0, 1]), IMAGES, [0] * 4, "t10k")
    (folder / "t10k-labels-idx1-ubyte.gz").unlink()
    assert only_warning("no labels", folder).test is None


@pytest.mark.parametrize("name", ["val/labels.csv", "val/notes.csv", "val_labels.csv"])
@pytest.mark.parametrize("ending", ["", ".png"])
def test_a_flat_split_with_a_table(tmp_path, name, ending):
    write_class_folders(tmp_path, IMAGES, ["train/a", "train/b", "val", "val"])
    write_table(tmp_path / name, [["id", "label"], [f"2{ending}", "b"], [f"3{ending}", "a"]])
    data = load_data(tmp_path)
    assert (label_names(data), label_names(data, "validation")) == (["a", "b"], ["b", "a"])
    assert (as_bytes(data.validation)[:, 0] == IMAGES[2:]).all()


def test_damaged_pictures_are_named_together_or_skipped(tmp_path):
    images, paths = noise(6), ["train/a", "train/a", "train/b", "train/c", "test/a", "test/b"]
    write_class_folders(tmp_path, images, paths)
    for index, size in ((0, 60), (3, 0), (4, 9)):
        path = tmp_path / paths[index] / f"{index}.png"
        path.write_bytes(path.read_bytes()[:size])
    named = r"3 images.*0\.png.*3\.png.*4\.png"
    with pytest.raises(TorchcapsError, match=named):
        load_data(tmp_path)
    data = only_warning(named, tmp_path, skip_damaged=True)
    assert (data.class_names, label_names(data, "test")) == (("a", "b"), ["b"])
    assert (as_bytes(data.train)[:, 0] == images[1:3]).all() and data.train.name(0) == "a/1.png"


def test_missing_pictures_are_named_together_or_skipped(tmp_path):
    path = table(tmp_path, ["label", *"aabb"])
    (tmp_path / "p" / "0.png").unlink()
    (tmp_path / "p" / "2.png").write_text("damaged")
    for source in (path, ([tmp_path / "p" / f"{n}.png" for n in range(4)], list("aabb"))):
        with pytest.raises(TorchcapsError, match=r"2 images.*0\.png.*2\.png"):
            load_data(source)
        data = only_warning("skipped 2 images", source, skip_damaged=True)
        assert (
            label_names(data) == ["a", "b"] and (as_bytes(data.train)[:, 0] == IMAGES[1::2]).all()
        )


def test_what_recurs_over_files_is_said_once(tmp_path):
    for index, folder in enumerate(["train/a", "train/b", "test/a", "test/b"]):
        pages = {"save_all": True, "append_images": [Image.fromarray(IMAGES[0])]}
        save_picture(tmp_path / folder / "x.tif", IMAGES[index], **pages)
    assert len(only_warning("only the first", tmp_path).test) == 2


def test_the_summary_names_unused_columns_of_a_table_of_pixels(tmp_path):
    rows = [[*row, n] for row, n in zip(pixel_rows(IMAGES, "abab"), ["age", *"1234"], strict=True)]
    assert load_data(write_table(tmp_path / "t.csv", [["Digits"], *rows])).summary == (
        "t.csv: 16 pixels a row, labels from 'label'.",
        "t.csv: columns not used: 'age'.",
        "t.csv: rows up to 1 are taken for a title.",
        "Rows of 16 values are read as 4×4 images; if they are signals, give --dims 1.",
    )


def test_a_split_that_is_opened_later_repeats_nothing(tmp_path, caplog):
    for split in ("train", "test"):
        write_class_folders(tmp_path / split, IMAGES, "aabb")
    first = load_data(tmp_path)
    data = load_data(tmp_path, class_names=first.class_names, preprocessing=first.preprocessing)
    with caplog.at_level("INFO", "torchcaps"):
        assert len(data.train) == 4
    assert data.summary and not set(data.summary) & set(caplog.messages)
