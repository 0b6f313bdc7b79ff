import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from support.datasets import noise, save_picture

from torchcaps import TorchcapsError, TorchcapsWarning
from torchcaps.data import Preprocessing, find_images, load_data, read_image

GREY = noise(1, 6, 10)[0]
CLEAN = torch.from_numpy(GREY)[None] / 255
PREPROCESS = Preprocessing((1, 6, 10))


def in_mode(mode):
    deep = {
        "I;16": GREY.astype("<u2") * 257,
        "I;16B": (GREY.astype("<u2") * 257).astype(">u2"),
        "I": GREY.astype(np.int32),
        "F": GREY.astype(np.float32) / 255,
    }
    return Image.fromarray(deep[mode]) if mode in deep else Image.fromarray(GREY).convert(mode)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *(("L", suffix) for suffix in (".png", ".BMP", ".gif", ".tif", ".pgm", ".jp2", ".tga")),
        *((mode, ".png") for mode in ("LA", "P", "RGB", "RGBA", "I;16")),
        *((mode, ".tiff") for mode in ("CMYK", "I;16", "I;16B", "I", "F")),
        ("I;16", ".pgm"),
        ("RGB", ".webp"),
    ],
)
def test_every_format_and_mode_gives_the_clean_pixels(tmp_path, mode, suffix):
    options = {"lossless": True} if suffix == ".webp" else {}
    path = save_picture(tmp_path / "a" / f"one{suffix}", in_mode(mode), **options)
    data = load_data(tmp_path)
    assert torch.equal(data.train.images([0])[0], CLEAN)
    for preprocess in (PREPROCESS, data.preprocessing):
        assert torch.equal(preprocess(read_image(path)), CLEAN)
        with Image.open(path) as unread:
            assert torch.equal(preprocess(unread), CLEAN)


STORED = {
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: np.transpose,
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).T,
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jpg", ".webp"])
@pytest.mark.parametrize("orientation", STORED)
def test_orientation_tags_are_applied_once(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = STORED[orientation](GREY)
    options = {".jpg": {"quality": 100}, ".webp": {"lossless": True}}.get(suffix, {})
    path = save_picture(tmp_path / "a" / f"one{suffix}", stored, exif=exif, **options)
    with Image.open(path) as unread:
        predicted = [PREPROCESS(unread), PREPROCESS(read_image(path))]
    for image in (load_data(tmp_path).train.images([0])[0], *predicted):
        torch.testing.assert_close(image, CLEAN, rtol=0, atol=3 / 255 if suffix == ".jpg" else 0)


@pytest.mark.parametrize(("ink", "expected"), [(255, CLEAN), (0, 1 - CLEAN)])
def test_a_drawing_on_transparency_stays_visible(ink, expected):
    rgba = np.dstack([np.full_like(GREY, ink)] * 3 + [GREY])
    for image in (Image.fromarray(rgba), rgba):
        torch.testing.assert_close(PREPROCESS(image), expected)


def test_one_bit_pictures():
    assert torch.equal(PREPROCESS(Image.fromarray(GREY > 127)), (CLEAN > 0.5).float())


def test_twelve_bit_pictures_use_their_whole_range(tmp_path):
    deep = GREY.astype(np.uint16) * 16
    path = save_picture(tmp_path / "a" / "one.png", deep)
    data = load_data(tmp_path)
    assert data.preprocessing.pixel_range == (0, 4095)
    torch.testing.assert_close(data.train.images([0])[0, 0], torch.tensor(deep / 4095).float())
    assert torch.equal(data.preprocessing(read_image(path)), data.train.images([0])[0])


def test_further_frames_are_not_dropped_silently(tmp_path):
    more = [Image.fromarray(255 - GREY)]
    path = save_picture(tmp_path / "a.tif", GREY, save_all=True, append_images=more)
    with pytest.warns(TorchcapsWarning, match="only the first"):
        assert torch.equal(PREPROCESS(read_image(path)), CLEAN)


def test_remarks_on_many_files_become_one_warning(tmp_path):
    more = {"save_all": True, "append_images": [Image.fromarray(GREY)]}
    for index in range(9):
        save_picture(tmp_path / "a" / f"{index}.tif", GREY, **more)
    with pytest.warns(TorchcapsWarning) as caught:
        load_data(tmp_path)
    assert len(caught) == 1 and str(caught[0].message).endswith("2.tif' and 6 more")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "empty file"),
        (lambda data: data[:60], "cut short"),
        (lambda data: b"<html>404</html>", "not an image"),
        (lambda data: b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
    ],
)
def test_a_damaged_picture_is_named(tmp_path, damage, cause):
    path = save_picture(tmp_path / "a" / "bad.png", GREY)
    path.write_bytes(damage(path.read_bytes()))
    for read in (lambda: read_image(path), lambda: load_data(tmp_path)):
        with pytest.raises(TorchcapsError, match=f"bad.png.*{cause}"):
            read()


@pytest.mark.parametrize("side", [13_000, 1_000_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    path = save_picture(tmp_path / "huge.png", GREY)
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(TorchcapsError, match="limit of 150,000,000 pixels"):
        read_image(path)


def test_find_images_sorts_and_drops_only_litter(tmp_path):
    wanted = [tmp_path / name for name in ("2.PNG", "10.png", "no-ending", "猫/ü.png")]
    litter = ["._2.PNG", "__MACOSX/a.png", ".ipynb_checkpoints/2-checkpoint.png", "@eaDir/a.png"]
    for path in [*wanted, *(tmp_path / name for name in litter)]:
        save_picture(path, GREY, format="PNG")
    for name in (".DS_Store", "Thumbs.db", "desktop.ini", "2.PNG:Zone.Identifier"):
        (tmp_path / name).write_text("x")
    assert find_images([tmp_path]) == wanted
    assert find_images([wanted[1], str(wanted[0])]) == [wanted[1], wanted[0]]

    (tmp_path / "notes.txt").write_text("x")
    save_picture(tmp_path / ".5.png", GREY)
    with pytest.warns(TorchcapsWarning, match=r"\.5\.png.*notes\.txt"):
        assert find_images(tmp_path) == wanted


def test_find_images_errors(tmp_path):
    with pytest.raises(TorchcapsError, match="does not exist"):
        find_images([tmp_path / "missing"])
    with pytest.raises(TorchcapsError, match="no images"):
        find_images([tmp_path])
    (tmp_path / "loop").symlink_to(tmp_path)
    with pytest.raises(TorchcapsError, match="link to a folder that contains it"):
        find_images([tmp_path])
