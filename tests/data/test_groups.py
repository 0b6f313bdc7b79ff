import numpy as np
import pytest
from support.datasets import as_bytes, noise, pixel_rows, write_class_folders, write_table
from support.patients import write_patients
from support.runs import train_tiny

from torchcaps import TorchcapsError, TorchcapsWarning
from torchcaps.data import load_data

IMAGES = noise(60, 4, 4)
PATIENTS = np.arange(60) // 3
LABELS = PATIENTS % 2
NAMES = [f"p{patient}" for patient in PATIENTS]


def groups_by_image(split):
    return dict(zip(map(bytes, as_bytes(split)), split.groups.tolist(), strict=True))


def as_folders(root):
    paths = [f"{label}/{name}" for label, name in zip(LABELS, NAMES, strict=True)]
    return write_class_folders(root, IMAGES, paths), {"group_folders": True}


def as_file_list(root):
    write_class_folders(root, IMAGES, ["all"] * 60)
    rows = [[f"{i}.png", NAMES[i], str(LABELS[i])] for i in range(60)]
    return write_table(root / "t.csv", [["file", "who", "dx"], *rows]), {"group_column": "who"}


def as_pixel_table(root):
    rows = [
        [*row, name] for row, name in zip(pixel_rows(IMAGES, LABELS), ["who", *NAMES], strict=True)
    ]
    return write_table(root / "t.csv", rows), {"group_column": "Who"}


def as_npz(root, keys=("x", "y", "groups")):
    np.savez(root / "a.npz", **dict(zip(keys, (IMAGES, LABELS, NAMES), strict=True)))
    return root / "a.npz", {}


@pytest.mark.parametrize(
    "write",
    [
        as_folders,
        as_file_list,
        as_pixel_table,
        as_npz,
        lambda root: as_npz(root, ("x_train", "y_train", "groups_train")),
        lambda root: ((IMAGES, LABELS, NAMES), {}),
        lambda root: ((list(IMAGES), list(LABELS), np.array(NAMES)), {}),
    ],
)
def test_every_source_of_groups(tmp_path, write):
    source, options = write(tmp_path)
    data, expected = load_data(source, **options), dict(zip(map(bytes, IMAGES), NAMES, strict=True))
    assert data.class_names == ("0", "1") and groups_by_image(data.train) == expected
    assert "Groups: 20 in train." in data.summary
    assert groups_by_image(data.train.subset([50, 2])).items() < expected.items()
    assert groups_by_image(load_data(data, class_names=["1", "0"]).train) == expected


def test_three_items_are_no_triple():
    data = load_data([[image, label] for image, label in zip(IMAGES, "aba", strict=False)])
    assert (len(data.train), data.train.groups) == (3, None)
    assert load_data((IMAGES[:2], [0, 1], [7, 8])).train.groups.tolist() == ["7", "8"]


def test_a_patient_under_two_classes_is_one_group(tmp_path):
    write_class_folders(tmp_path, IMAGES[:3], ["ill/ann", "well/ann/left", "well/bo"])
    assert load_data(tmp_path, group_folders=True).train.groups.tolist() == ["ann", "ann", "bo"]
    write_class_folders(tmp_path, IMAGES[:1], ["well"])
    with pytest.raises(TorchcapsError, match=r"in no group's folder: .*0\.png"):
        load_data(tmp_path, group_folders=True)


def test_faulty_groups_are_named(tmp_path):
    with pytest.raises(TorchcapsError, match="60 images need as many groups"):
        load_data((IMAGES, LABELS, NAMES[1:]))
    with pytest.raises(TorchcapsError, match="index 1: the group 'nan'"):
        load_data((IMAGES[:3], LABELS[:3], ["a", np.nan, "b"]))
    path, options = as_file_list(tmp_path)
    path.write_text(path.read_text().replace("p1,", ","))
    with pytest.raises(TorchcapsError, match="row 5 has no group"):
        load_data(path, **options)
    np.savez(tmp_path / "a.npz", x=IMAGES, y=LABELS, groups=["cats", "dogs"])
    with pytest.warns(TorchcapsWarning, match="without groups"):
        assert load_data(tmp_path / "a.npz").train.groups is None
    np.savez(tmp_path / "a.npz", x=IMAGES, y=LABELS, groups=np.arange(len(IMAGES)) / 4)
    with pytest.raises(TorchcapsError, match="--no-groups"):
        load_data(tmp_path / "a.npz")


def test_a_group_in_two_of_the_sources_splits_leaves_the_training_side():
    images = noise(60, 4, 5)
    parts = {"train": slice(40), "val": slice(40, 50), "test": slice(50, 60)}
    source = {name: (images[s], LABELS[s], PATIENTS[s]) for name, s in parts.items()}
    data = load_data(source)
    assert [len(split) for split in data.splits.values()] == [39, 8, 10]
    assert any("1 of the 40 images in train" in line for line in data.summary)
    assert [len(split) for split in load_data(source, groups=False).splits.values()] == [40, 10, 10]
    source["test"] = (images[50:], LABELS[50:], PATIENTS[:30:3])
    with pytest.raises(TorchcapsError, match=r"31 of the 40 .*--no-groups"):
        load_data(source)


def test_a_copy_of_a_test_image_is_not_trained_on_whatever_its_label():
    data = load_data({"train": (IMAGES[:40], LABELS[:40]), "test": (IMAGES[38:], 1 - LABELS[38:])})
    assert (as_bytes(data.train) == IMAGES[:38, None]).all() and len(data.test) == 22


def test_a_test_split_that_repeats_the_training_split_is_not_trained_with(tmp_path):
    with pytest.raises(TorchcapsError, match=r"60 of the 60 .*--no-groups"):
        train_tiny(tmp_path, data={"train": (IMAGES, LABELS), "test": (IMAGES, LABELS)})


def test_copies_are_one_group_and_join_their_patients():
    copied = load_data((IMAGES[PATIENTS], LABELS))
    for fold in copied.folds(5, seed=0):
        assert not {*map(bytes, as_bytes(fold.train))} & {*map(bytes, as_bytes(fold.test))}
    assert load_data((IMAGES[PATIENTS], LABELS), groups=False).train.groups is None
    images = IMAGES.copy()
    images[[3, 6]] = images[[0, 4]]
    assert load_data((images, LABELS, NAMES)).train.groups[:10].tolist() == ["p0"] * 9 + ["p3"]
    assert load_data((images, LABELS, NAMES), groups=False).train.groups is None


def test_blank_frames_are_no_copies():
    images = IMAGES * LABELS[:, None, None].astype(np.uint8)
    data = load_data({"train": (images[:40], LABELS[:40]), "test": (images[40:], LABELS[40:])})
    assert (len(data.train), data.train.groups) == (40, None)


@pytest.mark.parametrize("is_cached", [False, True])
def test_the_files_patients_are_groups(tmp_path, monkeypatch, is_cached):
    monkeypatch.setenv("TORCHCAPS_CACHE", str(tmp_path / "cache"))
    if is_cached:
        monkeypatch.setattr("torchcaps.data.cache.memory_limit", lambda: 0)
    folder = write_patients(tmp_path / "data", IMAGES[:12], LABELS[:12], NAMES[:12])
    for _ in range(2):
        data = load_data(folder)
        assert groups_by_image(data.train) == dict(
            zip(map(bytes, IMAGES[:12]), NAMES, strict=False)
        )
        assert any("patient IDs" in line for line in data.summary)


@pytest.mark.parametrize(("ids", "count"), [(["X1"] * 6, None), (["Anonymous"] * 4 + ["a"] * 2, 5)])
def test_an_id_that_stands_for_nobody_is_named_and_not_used(tmp_path, ids, count):
    data = load_data(write_patients(tmp_path, IMAGES[:6], LABELS[:6], ids))
    assert (None if data.train.groups is None else len({*data.train.groups})) == count
    assert any(repr(ids[0]) in line for line in data.summary)


def test_validation_has_every_class_that_can_spare_a_group():
    groups = np.arange(98) // 2
    data = load_data((noise(98, 4, 4), groups // 3, groups))
    for seed in range(3):
        held = data.with_validation(0.1, seed=seed).validation
        assert held.labels.bincount().tolist() == [2] * 16


@pytest.mark.parametrize("labels", [LABELS, np.stack([LABELS, PATIENTS % 3 == 0], 1)])
@pytest.mark.parametrize(("fraction", "count"), [(0.1, 6), (0.3, 18), (0.75, 45)])
def test_validation_takes_whole_groups(labels, fraction, count):
    data, seen = load_data((IMAGES, labels, PATIENTS)), set()
    for seed in range(3):
        split = data.with_validation(fraction, seed=seed)
        assert not {*split.train.groups} & {*split.validation.groups}
        assert (
            abs(len(split.validation) - count) <= 3
            and len(split.train) + len(split.validation) == 60
        )
        assert split.fingerprint() == data.with_validation(fraction, seed=seed).fingerprint()
        seen.add(split.fingerprint())
    assert len(seen) == 3
    assert len(data.with_validation(fraction, seed=0, limit=4).validation) == 3


def test_a_class_keeps_its_only_group():
    data = load_data((IMAGES, np.where(PATIENTS == 0, 2, LABELS), PATIENTS))
    for seed in range(5):
        assert set(data.with_validation(0.9, seed=seed).train.labels.tolist()) == {0, 1, 2}
    assert load_data((IMAGES, LABELS, LABELS)).with_validation(0.5, seed=0).validation is None


def test_groups_can_be_ignored():
    plain, grouped = load_data((IMAGES, LABELS)), load_data((IMAGES, LABELS, PATIENTS))
    assert grouped.fingerprint() != plain.fingerprint() == grouped.without_groups().fingerprint()
    one, other = (d.with_validation(0.2, seed=1) for d in (plain, grouped.without_groups()))
    assert one.fingerprint() == other.fingerprint()


@pytest.mark.parametrize("groups", [None, PATIENTS])
@pytest.mark.parametrize("labels", [LABELS, np.stack([LABELS, PATIENTS % 3 == 0], 1)])
def test_folds_divide_the_training_and_validation_images(labels, groups):
    data = load_data((IMAGES, labels, groups)).with_validation(0.2, seed=0)
    pooled = np.concatenate([as_bytes(data.train), as_bytes(data.validation)])
    rows = data.fold_indices(5, seed=1)
    assert sorted(np.concatenate(rows)) == list(range(60))
    assert any(set(a) != set(b) for a, b in zip(rows, data.fold_indices(5, seed=2), strict=True))
    for fold, held in zip(data.folds(5, seed=1), rows, strict=True):
        assert fold.validation is None and (as_bytes(fold.test) == pooled[held]).all()
        assert (as_bytes(fold.train) == np.delete(pooled, held, 0)).all()
        if labels.ndim == 1:
            assert fold.test.labels.bincount().tolist() == [6, 6]
        if groups is not None:
            assert not {*fold.train.groups} & {*fold.test.groups}


def test_thousands_of_groups():
    groups = np.arange(6000) // 2
    labels = np.where(np.arange(6000) % 1200 == 0, 2, groups % 2)
    for fold in load_data((noise(6000, 4, 4), labels, groups)).folds(5, seed=0):
        assert not {*fold.train.groups} & {*fold.test.groups}
        assert (len(fold.test), int((fold.test.labels == 2).sum())) == (1200, 1)


def test_too_few_for_the_folds():
    labels = np.where(PATIENTS < 2, "rare", "common")
    with pytest.raises(TorchcapsError, match=r"7 images of each class.*'rare' has 6"):
        load_data((IMAGES, labels)).folds(7, seed=0)
    with pytest.raises(TorchcapsError, match=r"3 groups of each class.*'rare' has 2"):
        load_data((IMAGES, labels, PATIENTS)).folds(3, seed=0)
    with pytest.raises(TorchcapsError, match="at least 2 folds"):
        load_data((IMAGES, labels)).folds(1, seed=0)
