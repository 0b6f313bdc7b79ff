"""Patients that the data states are groups without any option."""

import numpy as np
import pytest
from support.datasets import (
    as_bytes,
    label_names,
    noise,
    pixel_rows,
    write_class_folders,
    write_table,
)

from torchcaps import TorchcapsError
from torchcaps.data import load_data
from torchcaps.data.io.formats import read_file
from torchcaps.data.request import Request

IMAGES = noise(12, 4, 4)
PATIENTS = [str(100 + n // 2) for n in range(12)]
LABELS = list("aaaaaabbbbbb")
FILES = [f"{n}.png" for n in range(12)]
NESTED = [f"{label}/{patient}" for label, patient in zip(LABELS, PATIENTS, strict=True)]


def table(root, **columns):
    return write_table(root / "t.csv", [list(columns), *zip(*columns.values(), strict=True)])


def file_list(root, **columns):
    write_class_folders(root, IMAGES, ["all"] * 12)
    return table(root, file=FILES, **columns)


def value_rows(root):
    rows = zip(pixel_rows(IMAGES, LABELS), ["Subject", *PATIENTS], strict=True)
    return write_table(root / "t.csv", [[patient, *row] for row, patient in rows])


def arrays(root):
    np.savez(root / "a.npz", x=IMAGES, y=LABELS, subject_ids=np.array(PATIENTS, int))
    return root / "a.npz"


def listed_folders(root):
    write_class_folders(root, IMAGES, NESTED)
    return table(root, file=list(map("/".join, zip(NESTED, FILES, strict=True))), label=LABELS)


def table_beside(root, folders):
    table(root, file=FILES, patient=PATIENTS, age=["50", "60"] * 6)
    return write_class_folders(root, IMAGES, folders)


@pytest.mark.parametrize(
    "write",
    [
        lambda root: file_list(root, label=LABELS, patient_id=PATIENTS),
        lambda root: file_list(root, dx=LABELS, lesion_id=FILES, PatientNo=PATIENTS),
        lambda root: file_list(root, label=LABELS, group=PATIENTS),
        lambda root: write_class_folders(root, IMAGES, NESTED),
        lambda root: write_class_folders(
            root, IMAGES, [p.replace("/", "/images/") for p in NESTED]
        ),
        lambda root: write_class_folders(root, IMAGES, [p.replace("/", "/2020/") for p in NESTED]),
        lambda root: file_list(root, label=LABELS, subject=["x", "y"] * 6, patient_id=PATIENTS),
        lambda root: file_list(root, label=LABELS, patient_id=["unknown"] * 12, case_id=PATIENTS),
        listed_folders,
        lambda root: table_beside(root, LABELS),
        lambda root: table_beside(root, [f"{label}/scans" for label in LABELS]),
        value_rows,
        arrays,
    ],
)
def test_stated_patients_are_used_and_announced(tmp_path, write):
    data = load_data(source := write(tmp_path))
    assert (label_names(data), data.train.groups.tolist()) == (LABELS, PATIENTS)
    assert (as_bytes(data.train)[:, 0] == IMAGES).all()
    assert any("--no-groups" in line for line in data.summary)
    plain = load_data(source, groups=False)
    assert (label_names(plain), plain.train.groups) == (LABELS, None)


@pytest.mark.parametrize("inner", ["2019 2020 2021", "day/cam1 day/cam2 day/cam3"])
def test_years_and_cameras_are_no_patients(tmp_path, inner):
    folders = [f"{label}/{name}" for label, name in zip(LABELS, inner.split() * 4, strict=True)]
    assert load_data(write_class_folders(tmp_path, IMAGES, folders)).train.groups is None


def test_a_subject_is_no_sample(tmp_path):
    samples = {name: list(map(str, range(n, n + 12))) for n, name in enumerate("uvwpqr")}
    data = load_data(table(tmp_path, subject=PATIENTS, **samples, label=LABELS), dims=1)
    assert (data.preprocessing.shape, data.train.groups.tolist()) == ((1, 6), PATIENTS)


def test_patients_in_the_paths_of_a_list(tmp_path):
    folders = [f"patient{name}/study1" for name in PATIENTS]
    write_class_folders(tmp_path, IMAGES, folders)
    path = table(tmp_path, path=map("{}/{}".format, folders, FILES), label=LABELS)
    assert load_data(path).train.groups.tolist() == [f"patient{name}" for name in PATIENTS]


@pytest.mark.parametrize(
    ("write", "named"),
    [
        (
            lambda r: write_class_folders(r, IMAGES, map("{}/{}".format, LABELS, "LR" * 6)),
            "'L', 'R'",
        ),
        (lambda r: write_class_folders(r, IMAGES[:3], ["a/u", "b/v", "c/w"]), "'u', 'v', 'w'"),
        (lambda r: file_list(r, label=LABELS, patient=["Anonymous"] * 12), "'Anonymous'"),
        (lambda r: file_list(r, label=LABELS, patient=["7"] * 12), "'7'"),
        (lambda r: file_list(r, label=LABELS, group=["old", "young"] * 6), "'old', 'young'"),
    ],
)
def test_what_cannot_be_patients_is_named_and_not_used(tmp_path, write, named):
    data = load_data(write(tmp_path))
    assert data.train.groups is None
    assert any(f"{named} cannot be the patients" in line for line in data.summary)


def test_a_split_may_hold_one_patient(tmp_path):
    splits = ["test"] * 2 + ["train"] * 10
    data = load_data(write_class_folders(tmp_path, IMAGES, map("{}/{}".format, splits, NESTED)))
    assert data.test.groups.tolist() == ["100", "100"]


def test_unknown_patients_are_not_one_patient(tmp_path):
    names = ["P1", "p1", "", "", "unknown", "unknown", *PATIENTS[6:]]
    groups = load_data(file_list(tmp_path, label=LABELS, patient=names)).train.groups
    assert groups[0] == groups[1] and len(set(groups[:6])) == 5


def test_an_array_of_patients_with_a_gap_is_not_passed_over(tmp_path):
    np.savez(tmp_path / "a.npz", x=IMAGES[:3], y=[0, 1, 1], patients=[1, np.nan, 2])
    with pytest.raises(TorchcapsError, match=r"index 1.*--no-groups"):
        load_data(tmp_path / "a.npz")


def test_subjects_are_labels_only_if_asked_or_learned(tmp_path):
    path = file_list(tmp_path, subject=PATIENTS)
    with pytest.raises(TorchcapsError, match="label_column"):
        load_data(path)
    data = load_data(path, label_column="subject")
    again = load_data(path, class_names=data.class_names, preprocessing=data.preprocessing)
    for each in (data, again):
        assert (label_names(each), each.train.groups) == (PATIENTS, None)


def test_a_recording_states_its_subject(tmp_path):
    path = table(tmp_path, subject_number=["7"] * 12, ecg=list("314159265358"))
    sample = read_file(path, Request(dims=1))
    assert (sample.values.shape, sample.patient) == ((1, 12), "7")
