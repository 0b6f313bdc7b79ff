"""Scans keep their millimetres and one orientation, in any file or folder."""

import gzip
from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pydicom.data
import pytest
import torch
from support.datasets import noise
from support.medical import write_dicom

from torchcaps import TorchcapsError, TorchcapsWarning
from torchcaps.data import Preprocessing, Sample, load_data
from torchcaps.data.inputs import Inputs
from torchcaps.data.io.dicom import is_series
from torchcaps.data.io.formats import UnsupportedError, read_file
from torchcaps.data.listing import Listing
from torchcaps.data.request import Request
from torchcaps.data.transforms.geometry import plan_grid

VOLUME, SHUFFLED = noise(1, 5, 6, 7)[0], [3, 0, 4, 1, 2]
AXIAL, SAGITTAL = [1, 0, 0, 0, 1, 0], [0, 1, 0, 0, 0, -1]


def read(path, dims=3):
    return read_file(path, Request(dims=dims))


def write_scan(path, values, spacing):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(values.T, np.diag([*spacing[::-1], 1])), path)
    return path


def ball(diameter, shape, spacing):
    places = np.indices(shape).T - (np.array(shape) - 1) / 2
    return np.float32(np.linalg.norm(places * spacing, axis=-1) <= diameter / 2).T


def item(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return [dataset]


def position(index, directions):
    return (np.cross(directions[:3], directions[3:]) * 3.0 * index + [10, 20, 30]).tolist()


def write_series(folder, directions=AXIAL, order=SHUFFLED, **tags):
    for name, index in enumerate(order):
        write_dicom(
            folder / f"IM{name}",
            VOLUME[index],
            ImagePositionPatient=position(index, directions),
            ImageOrientationPatient=directions,
            PixelSpacing=[2, 1],
            **tags,
        )
    return folder


def write_frames(path, directions):
    planes = [item(ImagePositionPatient=position(index, directions)) for index in SHUFFLED]
    return write_dicom(
        path,
        VOLUME[SHUFFLED],
        SharedFunctionalGroupsSequence=item(
            PlaneOrientationSequence=item(ImageOrientationPatient=directions),
            PixelMeasuresSequence=item(PixelSpacing=[2, 1], SliceThickness=9),
        ),
        PerFrameFunctionalGroupsSequence=[item(PlanePositionSequence=p)[0] for p in planes],
    )


@pytest.fixture
def balls(tmp_path):
    """The same voxels, at 1 mm and at 3 mm."""
    for step in (1, 3):
        write_scan(tmp_path / f"{step}/a.nii", ball(8, (16,) * 3, 1), (step,) * 3)
    return tmp_path


@pytest.mark.parametrize(
    ("options", "shape", "spacing"),
    [
        ({}, (48, 48, 48), (1, 1, 1)),
        ({"spacing": (3, 2, 2)}, (16, 24, 24), (3, 2, 2)),
        ({"image_size": (12, 24, 24)}, (12, 24, 24), (4, 2, 2)),
        ({"image_size": (24, 30, 30), "fit": "pad"}, (24, 30, 30), (2, 2, 2)),
        ({"image_size": 30, "spacing": 1, "fit": "crop"}, (30, 30, 30), (1, 1, 1)),
    ],
)
def test_volumes_keep_their_millimetres(balls, options, shape, spacing):
    data = load_data(balls, dims=3, **options)
    preprocess = Preprocessing.from_dict(data.preprocessing.to_dict())
    assert (preprocess.shape[1:], preprocess.spacing) == (shape, spacing)
    assert f"A voxel is {'×'.join(map(str, spacing))} mm" in " ".join(data.summary)
    inputs = data.train.images([0, 1])
    cubic = inputs.sum((1, 2, 3, 4)).numpy() * np.prod(spacing)
    assert cubic == pytest.approx(ball(8, (16,) * 3, 1).sum() * np.array([1, 27]), rel=0.01)
    assert torch.equal(preprocess(balls / "3/a.nii"), inputs[1])


def test_what_lies_outside_the_field_of_view_is_named(balls):
    with pytest.warns(TorchcapsWarning, match="central 20×20×20 mm.*3/a.nii"):
        load_data(balls, dims=3, image_size=20, spacing=1)


@pytest.mark.parametrize(("usual", "odd"), [(0.05, 1), (1, 0.001)])
def test_a_scan_with_an_odd_spacing_is_named(usual, odd, tmp_path):
    for name, step in ("a/one", usual), ("b/two", usual), ("b/odd", odd):
        write_scan(tmp_path / f"{name}.nii", VOLUME, (step,) * 3)
    with pytest.raises(TorchcapsError, match=rf"^\S*odd.nii \(voxels of {odd}×.*both spacing and"):
        load_data(tmp_path, dims=3)
    assert len(load_data(tmp_path, dims=3, spacing=usual, image_size=7, fit="crop").train) == 3


def test_a_small_nodule_survives_in_a_chest_scan():
    spacing = (1.25, 0.7, 0.7)
    size, field = plan_grid([((1, 250, 512, 512), spacing)], None, None, "stretch")
    assert np.prod(size) <= 2**22
    part = Preprocessing((1, 12, 12, 12), field_of_view=tuple(12 * np.divide(field, size)))
    assert (
        part.apply(Sample(ball(4, (20, 36, 36), spacing)[None], spacing=spacing)).values.max() > 0.4
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dims": 3, "spacing": 1}, "states no spacing"),
        ({"dims": 3, "spacing": (1, 2)}, "one number or three"),
        ({"dims": 3, "spacing": 0}, "above 0"),
        ({"dims": 3, "intensity": "own"}, "set, case"),
        ({"dims": 3, "intensity": "case", "pixel_range": (0, 9)}, "leave out intensity"),
        ({"spacing": 1}, "for volumes"),
    ],
)
def test_options_that_cannot_apply_are_refused(options, cause):
    with pytest.raises(TorchcapsError, match=cause):
        load_data((noise(2, 3, 6, 7), [0, 1]), **options)


@pytest.mark.parametrize("directions", [AXIAL, SAGITTAL])
def test_one_scan_is_the_same_as_nifti_as_frames_and_as_slices(directions, tmp_path):
    affine = np.eye(4)
    first, second = np.array([position(0, directions), position(1, directions)])
    affine[:3] = np.transpose([directions[:3], 2 * np.array(directions[3:]), second - first, first])
    nibabel.save(
        nibabel.Nifti1Image(VOLUME.T, np.diag([-1, -1, 1, 1]) @ affine), tmp_path / "a.nii"
    )
    expected = read(tmp_path / "a.nii")
    series = write_series(tmp_path / "series", directions, PatientID="p1", Modality="MR")
    for path in write_frames(tmp_path / "a.dcm", directions), series:
        found = read(path)
        assert np.array_equal(found.values, expected.values)
        assert np.allclose(found.affine, expected.affine) and found.spacing == expected.spacing
    assert (found.patient, found.modality) == ("p1", "MR")


def test_only_a_run_that_learned_frames_as_stored_gets_them_so(tmp_path):
    for label in "ab":
        path = write_frames(tmp_path / label / "a.dcm", AXIAL)
    former, today = Preprocessing((1, 5, 6, 7)), load_data(tmp_path, dims=3).preprocessing
    assert np.allclose(former(path)[0] * 255, VOLUME[SHUFFLED])
    assert np.allclose(today(path)[0] * 255, VOLUME[..., ::-1])


def test_a_folder_that_is_no_single_volume_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="at one position"):
        read(write_series(tmp_path / "twice", order=[0, 1, 0, 1]))
    write_series(tmp_path / "two", SeriesInstanceUID="1.1")
    with pytest.raises(UnsupportedError, match="several DICOM series"):
        read(write_series(tmp_path / "two", order=[3, 0], SeriesInstanceUID="1.2"))
    for index in SHUFFLED:
        write_dicom(tmp_path / f"numbered/{5 - index}.dcm", VOLUME[index], InstanceNumber=index)
    assert np.array_equal(read(tmp_path / "numbered").values[0], VOLUME)
    write_dicom(tmp_path / "numbered/9.dcm", VOLUME[0])
    with pytest.raises(UnsupportedError, match="order is unknown"):
        read(tmp_path / "numbered")


def write_slices(folder, depths, numbers=None):
    """Each slice holds ten times its depth."""
    for number, depth in zip(numbers or range(len(depths)), depths, strict=True):
        place = {"ImagePositionPatient": [0, 0, depth], "ImageOrientationPatient": AXIAL}
        pixels = np.full((4, 4), 10 * depth)
        write_dicom(
            folder / f"{depth}", pixels, PixelSpacing=[1, 1], InstanceNumber=number, **place
        )
    return folder


def test_a_series_that_changes_its_step_is_resampled(tmp_path):
    found = read(write_slices(tmp_path, [0, 2.5, 5, 7.5, 10, 15, 20, 25]))
    assert found.spacing == (2.5, 1, 1)
    assert found.values[0, :, 0, 0].tolist() == list(range(0, 251, 25))


@pytest.mark.parametrize(
    ("depths", "numbers"),
    [([0, 3, 9, 12], None), ([0, 3, 6, 12], None), ([0, 3, 6, 12, 18], [1, 2, 3, 5, 7])],
)
def test_a_series_that_lost_slices_is_refused_or_skipped(depths, numbers, tmp_path):
    for label in "ab":
        write_series(tmp_path / label / "whole")
    write_slices(tmp_path / "a/gap", depths, numbers)
    with pytest.raises(TorchcapsError, match="gaps, and lie 3 to 6 mm apart"):
        load_data(tmp_path, dims=3)
    with pytest.warns(TorchcapsWarning, match="skipped 1 volume"):
        assert len(load_data(tmp_path, dims=3, skip_damaged=True, groups=False).train) == 2


def test_a_series_is_told_from_a_folder_of_volumes(tmp_path):
    (write_series(tmp_path / "slices") / "A.txt").write_text("notes")
    write_frames(tmp_path / "frames/a.dcm", AXIAL)
    listing = Listing(tmp_path)
    assert [is_series(each, 3) for each in listing.walk()] == [False, False, True]
    assert not is_series(listing.folders[1], 2)


def test_each_frame_has_its_own_slope(tmp_path):
    slopes = np.array([1, 2, 0.5, 8, 1])
    scales = [item(RescaleSlope=slope, RescaleIntercept=-slope) for slope in slopes]
    groups = [item(PixelValueTransformationSequence=each)[0] for each in scales]
    path = write_dicom(tmp_path / "a.dcm", VOLUME, PerFrameFunctionalGroupsSequence=groups)
    assert np.array_equal(read(path).values[0], (VOLUME - 1.0) * slopes[:, None, None])


def compress(path, syntax, frames):
    dataset = pydicom.dcmread(path)
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.PixelData = pydicom.encaps.encapsulate(frames)
    dataset["PixelData"].is_undefined_length = True
    dataset.save_as(path)


@pytest.mark.parametrize("signed", [0, 1])
@pytest.mark.parametrize("syntax", ["JPEGLossless", "JPEGLosslessSV1", "JPEGLSLossless"])
def test_losslessly_compressed_dicom(syntax, signed, tmp_path):
    values = VOLUME.astype("i2") * 16 - 2048 * signed
    path = write_dicom(tmp_path / "a.dcm", VOLUME, PixelRepresentation=signed)
    if "LS" in syntax:
        frames = [imagecodecs.jpegls_encode(each, out=9999) for each in values.view("u2")]
    else:
        words = values.view("u2") & 4095
        frames = [imagecodecs.jpeg8_encode(w, lossless=True, bitspersample=12) for w in words]
    compress(path, getattr(pydicom.uid, syntax), list(map(bytes, frames)))
    assert np.array_equal(read(path).values[0], values)
    assert np.array_equal(read(path, 2).values, values[:1])


def test_pydicoms_compressed_samples():
    def values(name):
        path = pydicom.data.get_testdata_file(f"{name}.dcm", download=False)
        return read(Path(path), 2).values

    assert np.array_equal(values("MR_small_jpeg_ls_lossless"), values("MR_small"))
    assert np.array_equal(values("SC_rgb_jpeg_gdcm"), values("SC_rgb_rle"))
    assert np.abs(values("SC_rgb_jls_lossy_line") - values("SC_rgb_rle").astype(int)).max() < 5
    assert (values("JPGExtended").shape, values("JPGExtended").max()) == ((1, 1024, 256), 264)


def test_a_sound_file_is_never_called_damaged(tmp_path):
    for label in "ab":
        path = write_dicom(tmp_path / label / "a.dcm", VOLUME[0])
    compress(path, pydicom.uid.MPEG4HP41, [b"video"])
    with pytest.raises(UnsupportedError, match=r"MPEG.*without compression"):
        load_data(tmp_path, skip_damaged=True)
    for ending in ("wav", "mat"):
        (path := tmp_path / f"a.{ending}").write_bytes(bytes(range(256)))
        with pytest.raises(UnsupportedError, match=f"{ending.upper()}.*NPY or CSV"):
            read(path, 1)


@pytest.mark.parametrize("ending", [".nii", ".nii.gz"])
def test_a_short_nifti_file_is_refused_by_its_header(ending, tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((660, 660, 660))
    content, path = header.binaryblock + bytes(68), tmp_path / f"a{ending}"
    path.write_bytes(gzip.compress(content) if ending.endswith("gz") else content)
    with pytest.raises(TorchcapsError, match="cut short: it declares 1,149,984,000 bytes"):
        read(path)


@pytest.mark.parametrize("table", [None, "folder,label\n{}\n", "id,label\n{}\n"])
def test_folders_of_slices_are_cases(table, tmp_path):
    routes = ["a/one", "a/two", "b/three"]
    for route in routes:
        write_series(tmp_path / "set" / route)
    source = tmp_path / "set"
    if table:
        names = routes if "folder" in table else [route[2:] for route in routes]
        rows = "\n".join(f"{name},{label}" for name, label in zip(names, "aab", strict=True))
        (source := source / "labels.csv").write_text(table.format(rows))
    data = load_data(source, dims=3, groups=False)
    assert data.train.labels.tolist() == [0, 0, 1]
    items = list(Inputs(tmp_path / "set/a", data.preprocessing))
    assert [item.path.name for item in items] == ["one", "two"]
    assert (items[0].values == data.train.images([0])[0]).all()
    with pytest.raises(TorchcapsError, match=r"slices .*no labels"):
        load_data(tmp_path / "set/a", dims=3)
