"""Deep colour, further bands, odd tags and DICOM: what Pillow alone would get wrong."""

import struct
import sys
import zlib

import numpy as np
import pydicom
import pytest
import tifffile
import torch
from PIL import Image, features
from support.datasets import noise, save_picture
from support.medical import write_dicom

from torchcaps import TorchcapsError, TorchcapsWarning
from torchcaps.data import Preprocessing, find_images, read_image
from torchcaps.data.io.formats import read_file, read_size
from torchcaps.data.request import Request
from torchcaps.data.sample import Caveats

DEEP = np.random.default_rng(0).integers(0, 4096, (5, 6, 10), np.uint16)
GREY = noise(1, 6, 10)[0]


def decode(path):
    sample = read_file(path, Request())
    Caveats(sample).warn()
    return sample.values


def read_header(path):
    """The size as the header gives it, and whether the values state no scale."""
    return *read_size(path, Request()), read_file(path, Request()).scale is None


def last(planes):
    return np.ascontiguousarray(np.moveaxis(planes, 0, -1))


def write_deep_png(path, planes):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    bands, height, width = planes.shape
    header = struct.pack(">2I5B", width, height, 16, {2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in last(planes)))
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    return path


@pytest.mark.parametrize("dtype", ["u1", "i1", "<u2", ">u2", "i2", "u4", "f2", "f4", "f8"])
@pytest.mark.parametrize(("count", "planar"), [(1, 0), (2, 0), (3, 0), (3, 1), (4, 0), (5, 1)])
def test_a_tiff_keeps_every_bit_and_band(tmp_path, dtype, count, planar):
    planes, path = DEEP[:count].astype(dtype), tmp_path / "a.tif"
    layout = {"planarconfig": "separate" if planar else "contig"} if count > 1 else {}
    if count == 4:
        layout["extrasamples"] = ["unspecified"]
    stored = planes if planar else last(planes).squeeze()
    kind = "rgb" if count in (3, 4) else "minisblack"
    tifffile.imwrite(path, stored, photometric=kind, compression="zlib", **layout)
    assert np.array_equal(decode(path), planes)
    assert read_header(path) == (6, 10, dtype != "u1")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_as_a_plain_one_is(tmp_path, orientation):
    tags = [(274, "H", 1, orientation)]
    tifffile.imwrite(tmp_path / "8.tif", GREY, extratags=tags)
    tifffile.imwrite(tmp_path / "16.tif", last(np.stack([GREY] * 3)).astype("u2"), extratags=tags)
    assert np.array_equal(decode(tmp_path / "16.tif")[:1], decode(tmp_path / "8.tif"))
    assert read_header(tmp_path / "16.tif")[:2] == read_header(tmp_path / "8.tif")[:2]


def test_white_is_zero_in_a_deep_tiff(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", 65535 - DEEP[0], photometric="miniswhite")
    assert np.array_equal(decode(tmp_path / "a.tif"), DEEP[:1])


def write_lzw_tiff(path, planes):
    """LZW without its dictionary: codes of 9 bits, each byte after a reset."""
    bits = "".join(f"{256:09b}{byte:09b}" for byte in last(planes).tobytes()) + f"{257:09b}"
    strip = np.packbits(np.array(list(bits), np.uint8)).tobytes()
    shape = last(planes).squeeze().shape
    layout = {"planarconfig": "contig"} if len(planes) > 1 else {}
    kind = "rgb" if len(planes) == 3 else "minisblack"
    tifffile.imwrite(
        path, iter([strip]), shape=shape, dtype="u2", photometric=kind, compression="zlib", **layout
    )
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages.first.tags["Compression"].overwrite(5)
    return path


@pytest.mark.parametrize("count", [1, 3, 5])
def test_lzw(tmp_path, count):
    assert np.array_equal(decode(write_lzw_tiff(tmp_path / "a.tif", DEEP[:count])), DEEP[:count])


@pytest.mark.parametrize("colours", [1, 3])
def test_a_16_bit_png_keeps_its_low_bits(tmp_path, colours):
    opaque = np.concatenate([DEEP[:colours], np.full_like(DEEP[:1], 65535)])
    for planes in (opaque, opaque[:3]):
        path = write_deep_png(tmp_path / "a.png", planes)
        assert np.array_equal(decode(path), DEEP[:colours]) and read_header(path) == (6, 10, True)


def test_deep_colour_by_path_or_unread_is_whole_and_as_a_picture_keeps_its_contrast(tmp_path):
    path = write_deep_png(tmp_path / "a.png", DEEP[:3])
    preprocess = Preprocessing((3, 6, 10), pixel_range=(0, 4095))
    expected = torch.tensor(DEEP[:3] / 4095).float()
    with Image.open(path) as unread:
        torch.testing.assert_close([preprocess(path), preprocess(unread)], [expected, expected])
    with pytest.warns(TorchcapsWarning, match="only the highest 8"):
        torch.testing.assert_close(preprocess(read_image(path)), expected, rtol=0, atol=0.002)


def test_what_is_discarded_is_said(tmp_path):
    for dtype in ("u1", "u2"):
        tifffile.imwrite(tmp_path / "a.tif", last(DEEP[:4].astype(dtype)), photometric="rgb")
        with pytest.warns(TorchcapsWarning, match="marked as transparency"):
            Preprocessing((3, 6, 10))(tmp_path / "a.tif")
    tifffile.imwrite(tmp_path / "a.tif", DEEP)
    with pytest.warns(TorchcapsWarning, match="only the first"):
        assert np.array_equal(decode(tmp_path / "a.tif"), DEEP[:1])


@pytest.mark.parametrize(
    "tags",
    [
        [(274, 3, 1, b"\6\0\0\0"), (282, 2, 3, b"72\0\0")],  # a resolution as text
        [(274, 2, 2, b"6\0\0\0")],
        [(274, 3, 2, b"\6\0\0\0")],
        [(274, 3, 1, b"\6\0\0\0"), (34665, 4, 1, b"\xff\xff\0\0")],  # a pointer to nowhere
    ],
)
@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.filterwarnings("ignore:::PIL")
def test_a_mistyped_camera_tag_does_not_matter(tmp_path, tags, suffix):
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    exif = b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(tags)) + entries + bytes(4)
    path = save_picture(tmp_path / f"a{suffix}", np.rot90(GREY), exif=exif, quality=100)
    assert read_header(path)[:2] == (6, 10)
    with Image.open(path) as unread:
        for pixels in (decode(path), 255 * Preprocessing((1, 6, 10))(unread).numpy()):
            np.testing.assert_allclose(pixels[0].astype(float), GREY, atol=3)


def test_avif_on_a_pillow_without_it(tmp_path, monkeypatch):
    Image.init()
    monkeypatch.delitem(Image.OPEN, "AVIF", raising=False)
    monkeypatch.delitem(features.modules, "avif", raising=False)
    (tmp_path / "a.avif").write_bytes(b"\0\0\0\x1cftypavif" + bytes(40))
    with pytest.raises(TorchcapsError, match=r"AVIF picture.*save it as JPEG"):
        read_image(tmp_path / "a.avif")


def test_dicom_is_rescaled_and_shown_with_high_values_white(tmp_path):
    plain = write_dicom(tmp_path / "a.dcm", DEEP[0], RescaleSlope=2, RescaleIntercept=-1024)
    assert np.array_equal(decode(plain)[0], 2 * DEEP[0].astype(int) - 1024)
    negative = write_dicom(
        tmp_path / "IM1", 4095 - DEEP[0], PhotometricInterpretation="MONOCHROME1"
    )
    assert np.array_equal(np.asarray(read_image(negative)), DEEP[0])
    assert find_images(tmp_path) == [plain, negative] and read_header(negative) == (6, 10, True)


def test_dicom_that_cannot_be_used(tmp_path, monkeypatch):
    path = write_dicom(tmp_path / "a.dcm", DEEP[0], Rows=60_000, Columns=60_000)
    with pytest.raises(TorchcapsError, match="over the limit"):
        decode(path)
    write_dicom(path, DEEP[0], Rows=7)
    with pytest.raises(TorchcapsError, match=r"a\.dcm is damaged"):
        decode(path)
    report = pydicom.dcmread(path)
    del report.Rows, report.PixelData
    report.save_as(path)
    with pytest.raises(TorchcapsError, match="no DICOM image"):
        decode(path)
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(TorchcapsError, match=r"DICOM file.*extra 'medical'"):
        decode(path)
