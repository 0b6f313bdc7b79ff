"""Volumes from arrays, NIfTI, TIFF and DICOM, and DICOM slices as pictures."""

import shutil
import sys

import nibabel
import numpy as np
import pydicom.data
import pytest
import tifffile
import torch
from support.datasets import as_bytes, label_names, noise, write_class_folders, write_table
from support.medical import write_dicom, write_nifti

from torchcaps import TorchcapsError, TorchcapsWarning
from torchcaps.data import load_data

VOLUMES, LABELS = noise(4, 5, 6, 7), "aabb"
WRITERS = {
    "ras.nii": write_nifti,
    "lps.nii.gz": lambda path, volume: write_nifti(path, volume, "LPS"),
    "sal.nii.gz": lambda path, volume: write_nifti(path, volume, "SAL"),
    ".npy": np.save,
    ".tif": tifffile.imwrite,
    ".dcm": write_dicom,
}


def write_volumes(root, volumes, ending="ras.nii"):
    for n, volume in enumerate(volumes):
        (root / LABELS[n]).mkdir(parents=True, exist_ok=True)
        WRITERS[ending](root / LABELS[n] / f"v{n}{ending}", volume)
    return root


@pytest.mark.parametrize("ending", WRITERS)
def test_every_format_and_orientation_gives_the_same_volumes(ending, tmp_path):
    data = load_data(write_volumes(tmp_path, VOLUMES, ending), dims=3, pixel_range=(0, 255))
    assert np.array_equal(as_bytes(data.train), VOLUMES[:, None])
    assert label_names(data) == list(LABELS)


def test_medmnists_layout(tmp_path):
    arrays = {"images": VOLUMES, "labels": np.array([[0], [1], [0], [1]])}
    named = {f"{split}_{key}": arrays[key] for split in ("train", "val", "test") for key in arrays}
    np.savez_compressed(tmp_path / "nodule.npz", **named)
    data = load_data(tmp_path / "nodule.npz", dims=3)
    for split in (data.train, data.validation, data.test):
        assert np.array_equal(as_bytes(split), VOLUMES[:, None])


def test_sizes_are_fitted_and_each_scan_has_its_own_scale(tmp_path):
    volumes = [noise(1, 6 + n, 8, 10 - n)[0].astype(np.float32) for n in range(4)]
    data = load_data(write_volumes(tmp_path, volumes, ".npy"), dims=3, intensity="case")
    assert data.preprocessing.shape == (1, 7, 8, 8)
    assert data.summary[1].startswith("Volumes of 6×8×7 to 9×8×10 are resampled to 7×8×8")
    brighter = load_data(([37 * v for v in volumes], list(LABELS)), dims=3, intensity="case")
    torch.testing.assert_close(brighter.train.images(slice(4)), data.train.images(slice(4)))
    assert load_data(tmp_path, dims=3, image_size=4).preprocessing.shape == (1, 4, 4, 4)
    assert load_data(data, image_size=(2, 3, 4)).preprocessing.per_scan


def test_groups_from_a_list_or_from_folders(tmp_path):
    for n, volume in enumerate(VOLUMES):
        write_nifti(tmp_path / "set" / LABELS[n] / f"p{n % 2}" / f"v{n}.nii.gz", volume)
    rows = [["scan", "label", "patient"], *([f"v{n}", LABELS[n], f"p{n % 2}"] for n in range(4))]
    listed = load_data(write_table(tmp_path / "t.csv", rows), dims=3, group_column="patient")
    nested = load_data(tmp_path / "set", dims=3, group_folders=True)
    assert listed.train.groups.tolist() == ["p0", "p1", "p0", "p1"]
    assert listed.fingerprint() == nested.fingerprint()


def test_damaged_volumes_are_all_named_or_skipped(tmp_path):
    write_volumes(tmp_path, VOLUMES)
    (tmp_path / "a/cut.nii").write_bytes((tmp_path / "a/v0ras.nii").read_bytes()[:400])
    np.save(tmp_path / "b/flat.npy", VOLUMES[0, 0])
    with pytest.raises(TorchcapsError, match=r"2 volumes .*cut\.nii.*--dims 3.*shape \(6, 7\)"):
        load_data(tmp_path, dims=3)
    with pytest.warns(TorchcapsWarning, match="skipped 2 volumes"):
        assert len(load_data(tmp_path, dims=3, skip_damaged=True).train) == 4


def test_a_huge_volume_is_refused_by_its_header(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    (write_volumes(tmp_path, VOLUMES) / "a/huge.nii").write_bytes(header.binaryblock + bytes(4))
    with pytest.raises(TorchcapsError, match="2000×2000×2000 is over the limit of 300,000,000"):
        load_data(tmp_path, dims=3)


def test_other_axes_are_refused_with_the_shape_and_the_flag(tmp_path):
    with pytest.raises(TorchcapsError, match=r"shape \(7, 6, 5\), is read as a volume .*--dims 3"):
        load_data(write_volumes(tmp_path / "scans", VOLUMES))
    with pytest.raises(TorchcapsError, match=r"shape \(8, 8\), is read as an image .*--dims 2"):
        load_data(write_class_folders(tmp_path / "pictures", noise(4), LABELS), dims=3)
    with pytest.raises(TorchcapsError, match=r"shape \(1, 5, 6, 7\).*--dims 3"):
        load_data((VOLUMES[:, None], list(LABELS)))
    with pytest.raises(TorchcapsError, match=r"shape \(28, 28, 28\).*--dims 3"):
        load_data((noise(4, 28, 28, 28), list(LABELS)))
    assert "give --dims 3" in load_data((noise(4, 8, 28, 28), list(LABELS))).summary[-1]


@pytest.mark.parametrize(
    ("ending", "module", "dims", "kind"),
    [("ras.nii", "nibabel", 3, "NIfTI"), (".dcm", "pydicom", 2, "DICOM")],
)
def test_without_the_extra_the_error_names_it(ending, module, dims, kind, tmp_path, monkeypatch):
    write_volumes(tmp_path, VOLUMES, ending)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(
        TorchcapsError, match=rf"^\S* is a {kind} file[^;]*'medical': pip install \w+$"
    ):
        load_data(tmp_path, dims=dims, skip_damaged=True)


def test_pydicoms_samples_are_ordinary_pictures(tmp_path):
    for label, name in (("ct", "CT_small.dcm"), ("mr", "MR_small.dcm")):
        (tmp_path / label).mkdir()
        shutil.copy(pydicom.data.get_testdata_file(name, download=False), tmp_path / label)
    data = load_data(tmp_path, image_size=128, pixel_range=(-1024, 3071))
    ct = pydicom.dcmread(tmp_path / "ct/CT_small.dcm")
    expected = (ct.pixel_array + float(ct.RescaleIntercept) + 1024) / 4095
    torch.testing.assert_close(data.train.images([0])[0, 0], torch.tensor(expected).float())
