"""A value keeps its meaning, whatever file holds it and whatever is read with it."""

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from support.datasets import noise, save_picture
from support.medical import write_dicom, write_nifti

from torchcaps import TorchcapsError
from torchcaps.data import Preprocessing, augment, load_data
from torchcaps.data.io.formats import read_file
from torchcaps.data.request import Request

RAMP = np.linspace(0, 1, 64).reshape(8, 8)
DEEP = np.random.default_rng(0).integers(0, 4096, (4, 6, 10), np.uint16)


def place(root, index, ending):
    (folder := root / f"{index:03}").mkdir(parents=True)
    return folder / f"one{ending}"


def inputs(data):
    return data.train.images(slice(None)).numpy()


def lesion(background, level, dtype="f4"):
    volume = np.full((8, 8, 8), background, dtype)
    volume[3:5, 3:5, 3:5] = level
    return volume


def volumes(cases, **options):
    return load_data((np.stack(cases), range(len(cases))), dims=3, **options)


def test_each_dicom_file_is_scaled_by_its_own_bits_window_and_sense(tmp_path):
    negative = {"PhotometricInterpretation": "MONOCHROME1"}
    window = {"WindowCenter": [1000, 5], "WindowWidth": [1000, 9], "RescaleIntercept": -100}
    files = [(RAMP * (2**n - 1), {"BitsStored": n}) for n in (10, 12, 14, 16)]
    files += [(4095 * (1 - RAMP), negative), (600 + 999 * RAMP, window)]
    files += [(1599 - 999 * RAMP, window | negative)]
    for index, (pixels, tags) in enumerate(files):
        path = write_dicom(place(tmp_path, index, ".dcm"), pixels.round(), **tags)
    assert np.abs(inputs(load_data(tmp_path)) - RAMP).max() < 1e-3
    asked = load_data(tmp_path, pixel_range=(0, 65535)).preprocessing
    for unchanged in asked, Preprocessing((1, 8, 8), pixel_range=(0, 65535)):
        assert unchanged(path).max() == pytest.approx(3395 / 65535)


@pytest.mark.parametrize(
    ("modality", "levels", "expected"),
    [("PT", (500, 4095), (500 / 4095, 1)), ("CT", (300, 1500), (300 / 4095, 1500 / 4095))],
)
def test_ct_and_pet_pictures_share_a_scale_despite_windows(modality, levels, expected, tmp_path):
    for index, level in enumerate(levels):
        window = {"WindowCenter": level / 4, "WindowWidth": level / 2}
        write_dicom(place(tmp_path, index, ".dcm"), RAMP * level, Modality=modality, **window)
    assert inputs(load_data(tmp_path)).max((1, 2, 3)) == pytest.approx(expected)


def test_dicom_volumes_of_other_bit_counts_do_not_show_their_scanner(tmp_path):
    for bits in (10, 12):
        frames = np.stack([RAMP * (2**bits - 1)] * 3).round()
        write_dicom(place(tmp_path, bits, ".dcm"), frames, BitsStored=bits)
    assert np.abs(inputs(load_data(tmp_path, dims=3)) - RAMP).max() < 1e-3


def test_deep_pictures_among_plain_ones_get_a_fitted_scale(tmp_path, monkeypatch):
    monkeypatch.setattr("torchcaps.data.fitting._SURVEYED", 2)
    for index in (0, 3):
        save_picture(place(tmp_path, index, ".png"), noise(1, 8, 8, 3)[0])
    for index, level in (1, 4095), (2, 200):
        Image.fromarray(np.full((8, 8), level, "u2")).save(place(tmp_path, index, ".png"))
    assert inputs(load_data(tmp_path))[1:3, 0, 0, 0] == pytest.approx([1, 200 / 4095])


@pytest.mark.parametrize("size", [8, 5])
@pytest.mark.parametrize(("dtype", "top"), [("u2", 4095), ("u2", 255), ("f4", 1)])
def test_brighter_pictures_than_in_training_stay_apart(dtype, top, size):
    trained = (np.stack([RAMP, RAMP.T]) * top).astype(dtype)
    preprocess = load_data((trained, [0, 1]), image_size=size).preprocessing
    for share in (1.02, 1.09, 5):
        bright = np.full((8, 8), share * top).astype(dtype)
        assert preprocess(bright).numpy() == pytest.approx(bright[0, 0] / top)


@pytest.mark.parametrize("options", [{}, {"pixel_range": (0, 255)}])
def test_a_run_on_bytes_scales_other_types_by_their_type_or_refuses(options):
    preprocess = load_data((noise(2, 8, 8), [0, 1]), **options).preprocessing
    for dtype, level in ("u2", 13107), ("i8", 51), ("f4", 0.2), ("f4", 51):
        assert preprocess(np.full((8, 8), level, dtype)).numpy() == pytest.approx(0.2)
    for dtype, level in ("u2", 200), ("u2", 300), ("u2", 4095), ("i8", 300), ("f4", 1.5):
        with pytest.raises(TorchcapsError, match=f"to {level}.*convert it"):
            preprocess(np.full((8, 8), level, dtype))
    among_bright = np.uint16([RAMP * 60000, RAMP * 200])
    with pytest.raises(TorchcapsError, match="up to 200"):
        load_data((among_bright, [0, 1]), preprocessing=preprocess)


@pytest.mark.parametrize("dims", [2, 3])
def test_fractions_that_grow_never_turn_into_bytes(dims):
    trained = np.random.default_rng(0).random((2, *(8,) * dims), "f4")
    preprocess = load_data((trained, [0, 1]), dims=dims).preprocessing
    assert preprocess(16 * trained[0])[0].numpy() == pytest.approx(16 * trained[0])
    with pytest.raises(TorchcapsError, match="run from 0 to 1; convert it"):
        preprocess(20 * trained[0])


def test_a_window_that_was_asked_for_clips_and_refuses_nothing():
    slices = np.stack([RAMP, RAMP.T]) * 4000 - 1000
    assert np.ptp(inputs(load_data((slices, [0, 1]), pixel_range=(-160, 240)))) == 1


def test_augmentation_clips_only_what_lay_in_range():
    images = torch.tensor([1, 1.5]).view(2, 1, 1, 1).repeat(20, 1, 2, 2)
    changed = augment(images, gain=0.1, generator=torch.Generator())
    assert changed[::2].max() == 1 and changed[1::2].min() >= 1.35


@pytest.mark.parametrize("other", ["u1", "u2", "f4"])
def test_a_blank_float_tiff_is_as_dark_as_in_the_set(other, tmp_path):
    pictures = [(RAMP * 255).astype(other), np.float32(RAMP * 255), np.ones((8, 8), "f4")]
    for index, pixels in enumerate(pictures):
        tifffile.imwrite(place(tmp_path, index, ".tif"), pixels)
    assert inputs(load_data(tmp_path))[2] == pytest.approx(1 / 255)


def test_dim_deep_pictures_fill_the_range():
    assert inputs(load_data((np.uint16([RAMP * 5000] * 2), [0, 1]))).max() == 1


@pytest.mark.parametrize(
    ("background", "levels"), [(-100, (-50, 600)), (0.5, (2, 20)), (10, (60, 250))]
)
def test_uptake_survives_in_ct_crops_pet_and_bytes(background, levels, tmp_path):
    for index, level in enumerate(levels):
        volume = lesion(background, level)
        volume[0] += 1
        write_nifti(place(tmp_path, index, ".nii"), volume)
    data = load_data(tmp_path, dims=3)
    low, high = (np.ptp(each) for each in inputs(data))
    assert high / low == pytest.approx((levels[1] - background) / (levels[0] - background), 1e-4)
    assert any("share one scale" in line for line in data.summary)
    assert load_data(tmp_path, dims=3, intensity="case").preprocessing.per_scan


def test_bytes_in_nifti_share_their_scale(tmp_path):
    for index, level in enumerate((10, 250)):
        write_nifti(place(tmp_path, index, ".nii"), lesion(0, level, "u1"))
    peaks = inputs(load_data(tmp_path, dims=3)).max((1, 2, 3, 4))
    assert peaks == pytest.approx([10 / 255, 250 / 255])


def test_volumes_have_their_own_scale_in_mri_or_if_far_apart(tmp_path):
    scan = noise(1, 4, 5, 6)[0].astype("f4")
    assert not volumes([scan, 19 * scan]).preprocessing.per_scan
    assert volumes([scan, 21 * scan]).preprocessing.per_scan
    assert not volumes([scan, 21 * scan], intensity="set").preprocessing.per_scan
    for index in range(2):
        write_dicom(place(tmp_path / "dicom", index, ".dcm"), scan, Modality="MR")
    assert load_data(tmp_path / "dicom", dims=3).preprocessing.per_scan
    path = write_nifti(tmp_path / "one.nii.gz", scan)
    path.with_name("one.json").write_text('{"Modality": "MR"}')
    assert read_file(path, Request(dims=3)).modality == "MR"


@pytest.mark.parametrize(("dtype", "top"), [("u1", 255), ("f4", 255), ("f4", 4095), ("i2", 4095)])
def test_a_dark_volume_stays_dark(dtype, top):
    preprocess = volumes([lesion(0, top, dtype)] * 2).preprocessing
    assert preprocess(np.ones((8, 8, 8), dtype)).numpy() == pytest.approx(1 / top)


@pytest.mark.parametrize("dims", [2, 3])
def test_ct_with_an_outlier_or_a_fill_is_ct(dims):
    scans = np.full((3, *(24,) * dims), -1000, "i2")
    scans[..., 8:16, 8:16] = 40
    scans[..., :2] = -8192
    scans[0].flat[-1] = 12000
    scans[1].flat[-2:] = 1500, 2500
    data = load_data({"train": (scans, [0, 1, 0]), "test": (scans, [0, 1, 0])}, dims=dims)
    seen = data.test.images(slice(None)).numpy()
    assert seen[..., 8:16, 8:16] == pytest.approx(0.52) and seen.min() == 0
    assert seen[1].ravel()[-2:] == pytest.approx([1.25, 1.75])


@pytest.mark.parametrize(("mean", "deviation"), [(0, 1000), (0, 400), (-900, 60), (-1040, 8)])
def test_other_signed_values_are_not_ct(mean, deviation):
    values = np.random.default_rng(0).normal(mean, deviation, (2, 8, 8, 8))
    assert volumes(values).preprocessing.pixel_range == (values.min(), values.max())


def test_nan_in_a_volume_is_background(tmp_path):
    masked, plain = lesion(np.nan, 0.5), lesion(0, 0.5)
    data = volumes([masked, plain])
    assert np.array_equal(*inputs(data))
    for given in masked, write_nifti(tmp_path / "a.nii", masked):
        assert np.array_equal(data.preprocessing(given)[0], plain)
    with pytest.raises(TorchcapsError, match="NaN"):
        data.preprocessing(masked * np.nan)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize(
    ("count", "how"),
    [
        (2, {"imagej": True, "metadata": {"axes": "CYX"}}),
        (3, {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}}),
        (4, {"photometric": "rgb"}),
    ],
)
def test_channels_as_pages_or_tagged_as_alpha_are_all_read(count, how, dtype, tmp_path):
    planes = DEEP[:count].astype(dtype)
    for index in range(2):
        stored = np.moveaxis(planes, 0, -1) if count == 4 else planes
        tifffile.imwrite(place(tmp_path, index, ".tif"), stored, **how)
    expected = planes / (255 if dtype == "u1" else 4095)
    assert inputs(load_data(tmp_path))[0] == pytest.approx(expected)


def test_transparency_that_hides_nothing_is_no_channel(tmp_path):
    for index in range(2):
        Image.fromarray(noise(1, 6, 6, 3)[0]).convert("RGBA").save(place(tmp_path, index, ".tif"))
    assert load_data(tmp_path).preprocessing.shape == (3, 6, 6)


@pytest.mark.parametrize("kind", ["P6", "P3", "jp2"])
@pytest.mark.parametrize("white", [4095, 65535])
def test_deep_colour_keeps_every_bit(kind, white, tmp_path):
    pixels = np.ascontiguousarray(np.moveaxis(DEEP[:3], 0, -1))
    text = " ".join(map(str, pixels.flat)).encode()
    content = {
        "P6": b"P6 10 6 %d\n" % white + pixels.astype(">u2").tobytes(),
        "P3": b"P3 10 6 %d\n" % white + text,
        "jp2": imagecodecs.jpeg2k_encode(pixels, bitspersample=white.bit_length(), reversible=True),
    }
    for index in range(2):
        place(tmp_path, index, ".jp2" if kind == "jp2" else ".ppm").write_bytes(content[kind])
    assert inputs(load_data(tmp_path))[0] == pytest.approx(DEEP[:3] / 4095)


def test_a_binary_image_is_never_taken_for_a_black_one():
    binary, labels = np.eye(4, dtype=np.uint8)[None].repeat(2, axis=0), [0, 1]
    of_booleans = load_data((binary.astype(bool), labels)).preprocessing
    assert load_data((binary, labels), preprocessing=of_booleans).train.images([0]).max() == 1
    of_floats = load_data((binary.astype(float), labels)).preprocessing
    with pytest.raises(TorchcapsError, match="binary or nearly black"):
        load_data((binary, labels), preprocessing=of_floats)
