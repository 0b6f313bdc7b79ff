"""What is a class and what is an input, without any option."""

import re

import numpy as np
import pytest
import torch
from support.datasets import (
    as_bytes,
    label_names,
    noise,
    pixel_rows,
    save_picture,
    write_class_folders,
    write_table,
)

from torchcaps import TorchcapsError, TorchcapsWarning
from torchcaps.data import Preprocessing, load_data
from torchcaps.data.inputs import Inputs
from torchcaps.data.sources.masks import masks_among

IMAGES = noise(7, 4, 4)
FILES = [f"{n}.png" for n in range(7)]
SPELLINGS = ["cat", "N/A", "CAT", "cat.", "sea lion", "Sea_Lion", "sea lion"]


def as_run(data):
    return {"class_names": data.class_names, "preprocessing": data.preprocessing}


def file_list(root, rows):
    write_class_folders(root, IMAGES, ["all"] * 7)
    return write_table(root / "t.csv", rows)


def pictures(root, *names):
    for name, image in zip(names, IMAGES, strict=False):
        save_picture(root / name, image)
    return root


@pytest.mark.parametrize(
    "write",
    [
        lambda root: file_list(root, zip(FILES, SPELLINGS, strict=True)),
        lambda root: write_table(root / "t.csv", pixel_rows(IMAGES, SPELLINGS)),
        lambda root: (IMAGES, np.array(SPELLINGS)),
        lambda root: (list(IMAGES), SPELLINGS),
    ],
)
def test_spellings_are_one_class_and_na_is_none(tmp_path, write):
    source = write(tmp_path)
    with pytest.warns(TorchcapsWarning) as caught:
        data = load_data(source)
        assert load_data(source, **as_run(data)).fingerprint() == data.fingerprint()
    assert "'N/A' is no label" in str(caught[0].message) and "CAT as cat" in str(caught[1].message)
    assert label_names(data) == ["cat"] * 3 + ["sea lion"] * 3
    assert (as_bytes(data.train)[:, 0] == np.delete(IMAGES, 1, 0)).all()
    assert label_names(load_data(source, class_names=sorted({*SPELLINGS}))) == SPELLINGS


def test_spellings_of_folders(tmp_path):
    write_class_folders(tmp_path, IMAGES[:4], ["big cat", "big_cat", "dog", "unlabeled"])
    with pytest.warns(TorchcapsWarning):
        assert len((data := load_data(tmp_path)).class_names) == 2
    assert data.train.labels.tolist() == [0, 0, 1]


def test_short_names_and_signs_keep_their_meaning():
    with pytest.warns(TorchcapsWarning, match="separate classes"):
        assert len(load_data((IMAGES[:4], ["A", "a", "Delta", "delta"])).class_names) == 4
    with pytest.raises(TorchcapsError, match="'AA', 'Aa', 'aa' could be spellings"):
        load_data((IMAGES[:3], ["AA", "Aa", "aa"]))
    names = ["B-", "B", "EU", "NA", "+", "?", "-1"]
    assert label_names(load_data((IMAGES, names))) == names


def test_minus_one_is_uncertain_unless_it_is_the_only_no(tmp_path):
    rows = [["file", "u", "v"], ["0.png", "1", "1"], ["1.png", "-1.0", "1"]]
    assert label_names(load_data(file_list(tmp_path, rows))) == ["u+v", "v"]
    with pytest.warns(TorchcapsWarning, match="row 3: -1"):
        data = load_data(file_list(tmp_path, [*rows, ["2.png", "1", "0"]]))
    assert label_names(data) == ["u+v", "u"]


@pytest.mark.parametrize("name", ["test", "Test_images", "test1", "val"])
@pytest.mark.parametrize("inner", ["", "/x"])
def test_a_split_among_classes_is_left_out(tmp_path, name, inner):
    write_class_folders(tmp_path, IMAGES[:3], [f"cat{inner}", f"dog{inner}", name + inner])
    with pytest.warns(TorchcapsWarning, match=f"left out: '{name}'"):
        assert label_names(load_data(tmp_path)) == ["cat", "dog"]
    assert len(load_data(tmp_path, class_names=["cat", "dog", name]).train) == 3


@pytest.mark.parametrize("names", [["control", "test"], ["expired", "invalid", "valid"]])
def test_classes_that_sound_like_splits(tmp_path, names):
    assert (
        label_names(load_data(write_class_folders(tmp_path, IMAGES[: len(names)], names))) == names
    )


@pytest.mark.parametrize(
    ("inputs", "masks", "dims"),
    [
        ("a/images/1.png", "a/masks/1.png a/Ground Truth/other.png", 2),
        ("a/a (1).png", "a/a (1)_mask.png a/a (1)_mask_1.png", 2),
        ("a/img_01.png", "a/mask_01.png a_masks/01.png", 2),
        ("a/p/p_t1.nii.gz a/p/p_t2.nii.gz", "a/p/p_seg.nii.gz a/p/tumorMask.nii", 3),
        ("imagesTr/x.nii.gz", "labelsTr/x.nii.gz", 3),
        ("face/1.png face_mask/1.png face_mask/mask_1.png mask/1.png mask/2_mask.png", "", 2),
        ("cars/ford.png cars/ford_gt_red.png wine/red label.png wine/cork.png", "", 2),
        ("golf/2018/golf_1.jpg golf/2018/golf_GT_11.jpg", "", 2),
    ],
)
def test_which_files_are_masks(inputs, masks, dims):
    def routes(text):
        return [tuple(path.split("/")) for path in re.findall(r"\S.*?\.[a-z.]+", text)]

    assert masks_among(routes(f"{inputs} {masks}"), dims) == set(routes(masks))


def test_a_column_of_masks_is_no_column_of_classes(tmp_path):
    path = file_list(tmp_path, [["file", "mask"], *([name, f"m{name}"] for name in FILES)])
    with pytest.raises(TorchcapsError, match="'mask' lists files"):
        load_data(path)


def test_masks_are_no_inputs(tmp_path):
    pictures(tmp_path, "a/images/0.png", "b/images/1.png", "a/masks/0.png", "b/masks/1.png")
    with pytest.warns(TorchcapsWarning, match="masks are left out.*a/masks/0.png"):
        assert (as_bytes(load_data(tmp_path).train)[:, 0] == IMAGES[:2]).all()
    path = write_table(tmp_path / "t.csv", [["id", "label"], ["0", "x"], ["1", "y"]])
    assert (as_bytes(load_data(path).train)[:, 0] == IMAGES[:2]).all()


@pytest.mark.parametrize(
    "names", ["images/0.png masks/0.png", "p1/p1.png p1/p1_seg.png p2/p2.png p2/p2_seg.png"]
)
def test_masks_without_classes_are_refused(tmp_path, names):
    with pytest.raises(TorchcapsError, match=r"their masks .* but no classes"):
        load_data(pictures(tmp_path, *names.split()))


def test_a_table_that_differs_from_the_folders_is_named(tmp_path):
    data = load_data(write_class_folders(tmp_path, IMAGES[:4], "aabb"))
    for labels, agrees in ("AABB", True), ("0011", True), ("abbb", False), ("bbaa", False):
        write_table(tmp_path / "meta.csv", [["file", "kind"], *zip(FILES, labels, strict=False)])
        with pytest.warns(TorchcapsWarning, match="meta.csv"):
            assert label_names(load_data(tmp_path, **({} if agrees else as_run(data)))) == [*"aabb"]
        if not agrees:
            with pytest.raises(TorchcapsError, match=r"meta\.csv: give label_column.*'kind'"):
                load_data(tmp_path)


def test_folders_that_a_table_labels_are_no_classes(tmp_path):
    write_class_folders(tmp_path, IMAGES[:3], ["p1", "p2", "p3"])
    write_table(tmp_path / "labels.csv", [["patient", "dx"], ["p1", "x"], ["p2", "x"], ["p3", "y"]])
    with pytest.raises(TorchcapsError, match=r"labels\.csv labels the folders"):
        load_data(tmp_path)


def test_a_pattern_chooses_the_files(tmp_path):
    pictures(tmp_path, "a/100.bmp", "b/101.BMP", "a/100.png", "b/101.png")
    found = [item.path.name for item in Inputs(tmp_path, Preprocessing((1, 4, 4)), pattern="*.bmp")]
    assert found == ["100.bmp", "101.BMP"]
    assert (as_bytes(load_data(tmp_path, pattern="*.bmp").train)[:, 0] == IMAGES[:2]).all()
    with pytest.raises(TorchcapsError, match=r"'\*\.jpg' fits none"):
        load_data(tmp_path, pattern="*.jpg")
    path = write_table(tmp_path / "t.csv", [["id", "label"], ["100", "x"], ["101", "y"]])
    with pytest.raises(TorchcapsError, match=r"could be.*--pattern"):
        load_data(path)
    assert (as_bytes(load_data(path, pattern="*.bmp").train)[:, 0] == IMAGES[:2]).all()
    write_table(path, [["a/100.bmp", "x"], ["a/100.png", "y"]])
    assert label_names(load_data(path, pattern="*.png")) == ["y"]


def test_a_dataset_is_named_by_its_numbering():
    dataset = torch.utils.data.TensorDataset(torch.zeros(2, 4, 4), torch.tensor([0, 5]))
    dataset.classes, dataset.class_to_idx = ["bright", "dark"], {"dark": 0, "bright": 5}
    assert label_names(load_data(dataset)) == ["dark", "bright"]


def test_a_mask_of_tokens_is_no_table_of_labels():
    tokens, y = noise(8, 16), np.arange(8) % 2
    mask = np.arange(16) < np.arange(4, 12)[:, None]
    for source in (tokens, mask, y), (tokens, mask), (list(tokens), noise(8, 16) > 99, y):
        with pytest.raises(TorchcapsError, match="like a mask"):
            load_data(source, dims=1)
    assert load_data((tokens, noise(8, 16) > 99), dims=1).multi_label


def test_three_planes_are_never_silently_one_picture():
    planes, grey = noise(3, 8, 8), Preprocessing((1, 8, 8))
    assert [item.values.shape for item in Inputs(planes, grey)] == [(1, 8, 8)] * 3
    assert (len(list(Inputs(planes[None], grey))), len(list(Inputs(planes[:, None], grey)))) == (
        1,
        3,
    )
    for unclear in noise(3, 9, 9), [planes]:
        with pytest.raises(TorchcapsError, match="one colour image or three grey"):
            list(Inputs(unclear, grey))
