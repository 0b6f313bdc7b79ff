import gzip
import io
import struct
import zipfile
import zlib

import numpy as np
import pytest
from scipy.io import savemat
from support.datasets import as_bytes, cifar_bytes, idx_bytes, label_names, noise, write_idx

from torchcaps import TorchcapsError, TorchcapsWarning
from torchcaps.data import load_data

X, Y = noise(4, 6, 8), np.array([1, 5, 1, 26])
IMAGES_FILE = "train-images-idx3-ubyte"


def assert_holds(data, split, images=X, labels=Y):
    assert label_names(data, split) == list(map(str, labels))
    assert (as_bytes(getattr(data, split))[:, 0] == images).all()


@pytest.mark.parametrize("zipped", [True, False])
def test_idx(tmp_path, zipped):
    folder = write_idx(tmp_path / "MNIST" / "raw", X, Y, zipped=zipped)
    write_idx(folder, X, Y)
    write_idx(folder, X[1:2], Y[1:2], "t10k", zipped)
    data = load_data(tmp_path)
    assert_holds(data, "train")
    assert_holds(data, "test", X[1:2], Y[1:2])
    assert_holds(load_data(folder / f"{IMAGES_FILE}.gz"), "train")


def test_idx_renamed_or_unpacked_by_a_browser(tmp_path):
    (tmp_path / "Test-Images.idx3-ubyte").write_bytes(idx_bytes(X))
    (tmp_path / "test-labels-idx1-ubyte.gz").write_bytes(idx_bytes(Y))
    data = load_data(tmp_path)
    assert_holds(data, "test")
    assert data.train is None


def idx_header(*shape):
    return struct.pack(f">4B{len(shape)}I", 0, 0, 8, len(shape), *shape)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<html>", "not an IDX file"),
        (idx_bytes(X)[:-1], "cut short"),
        (idx_bytes(X) + b"\0", "more data"),
        (idx_bytes(X[:3]), "3 inputs but 4 labels"),
        (gzip.compress(idx_bytes(X))[:-12], "cut short"),
        (gzip.compress(idx_bytes(X))[:-8] + bytes(8), "damaged"),
        (idx_header(4, 0, 8), "no images"),
        (idx_header(2**31, 28, 28), "limit is 100,000,000"),
        (idx_header(4, 2**16, 2**16), "limit of 150,000,000"),
        (idx_header(10**7, 1000, 1000), "limit is 256 GiB"),
        (gzip.compress(idx_header(4, 10**4, 10**4)), "declares 400,000,000 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_idx(tmp_path, content, cause):
    (write_idx(tmp_path, X, Y, zipped=False) / IMAGES_FILE).write_bytes(content)
    with pytest.raises(TorchcapsError, match=f"{IMAGES_FILE}.*{cause}"):
        load_data(tmp_path)


def test_idx_without_its_partner(tmp_path):
    (tmp_path / IMAGES_FILE).write_bytes(idx_bytes(X))
    with pytest.raises(TorchcapsError, match="needs one IDX file of labels"):
        load_data(tmp_path)


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": X, "y": Y},
        {"X": np.asfortranarray(X[..., None] / 255), "Y": Y.astype(">f4")},
        {"images": X[:, None], "labels": Y.astype(str), "data": X.reshape(4, -1)},
        {"arr_0": X, "arr_1": Y},
        {"x": X, "y": [2, 0, 2, 1], "class_names": ["5", "26", "1"]},
    ],
)
def test_npz(tmp_path, arrays):
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    assert_holds(load_data(tmp_path / "a.npz"), "train")


@pytest.mark.parametrize(
    "forms", [("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("{}X", "{}Y"), ("x{}", "y{}")]
)
def test_npz_and_npy_with_splits(tmp_path, forms):
    arrays = {}
    for split, rows in (("train", slice(4)), ("val", slice(1, 3)), ("test", slice(3, 4))):
        arrays |= {forms[0].format(split): X[rows], forms[1].format(split): Y[rows, None]}
    np.savez(tmp_path / "a.npz", **arrays)
    (tmp_path / "loose").mkdir()
    for key, array in arrays.items():
        np.save(tmp_path / "loose" / key, array)
    for data in map(load_data, (tmp_path / "a.npz", tmp_path / "loose")):
        assert_holds(data, "train")
        assert_holds(data, "validation", X[1:3], Y[1:3])
        assert_holds(data, "test", X[3:], Y[3:])


def test_an_npz_for_each_split(tmp_path):
    np.savez(tmp_path / "train.npz", x=X, y=Y)
    np.savez(tmp_path / "test.npz", x=X[3:], y=Y[3:])
    assert_holds(load_data(tmp_path), "test", X[3:], Y[3:])
    np.savez(tmp_path / "test.npz", x=X[3:])
    with pytest.warns(TorchcapsWarning, match="no labels"):
        assert load_data(tmp_path).test is None


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=np.array([Trap(tmp_path / "sprung")] * 4))
    with pytest.raises(TorchcapsError, match=r"\(y\) holds pickled"):
        load_data(tmp_path / "a.npz")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"a": X, "b": Y}, "found 'a', 'b'"),
        ({"x_train": X, "y_test": Y}, "no array of labels"),
        ({"x": X, "y": Y[:2]}, "4 inputs but 2 labels"),
        ({"x": X.astype(complex), "y": Y}, "complex"),
        ({"x": X.astype(str), "y": Y}, "must be numbers"),
    ],
)
def test_bad_npz(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(TorchcapsError, match=cause):
        load_data(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("shape", "column_major", "cause"),
    [
        ((10**9, 28, 28), False, "limit"),
        ((10**6, 100, 100), True, "limit is 4 GiB"),
        ((4, 1000, 1000), False, "cut short"),
    ],
)
def test_npz_sizes_are_checked_on_the_header(tmp_path, shape, column_major, cause):
    header = io.BytesIO()
    declared = {"descr": "|u1", "fortran_order": column_major, "shape": shape}
    np.lib.format.write_array_header_1_0(header, declared)
    np.savez(tmp_path / "a.npz", y=Y)
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(TorchcapsError, match=cause):
        load_data(tmp_path / "a.npz")


def test_cifar_batches(tmp_path):
    images = noise(5, 3, 32, 32)
    (tmp_path / "data_batch_1.bin").write_bytes(cifar_bytes(images[:2], [9, 0]))
    (tmp_path / "data_batch_2.bin").write_bytes(cifar_bytes(images[2:4], [3, 3]))
    (tmp_path / "test_batch.bin").write_bytes(cifar_bytes(images[4:], [9]))
    data = load_data(tmp_path)
    assert label_names(data) == ["truck", "airplane", "cat", "cat"]
    assert (as_bytes(data.train) == images[:4]).all() and (as_bytes(data.test) == images[4:]).all()
    (tmp_path / "batches.meta.txt").write_text("a\nb\nc\nd\n\n")
    assert label_names(load_data(tmp_path / "data_batch_2.bin")) == ["d", "d"]
    with pytest.raises(TorchcapsError, match=r"data_batch_1\.bin, index 0: the label is 9"):
        load_data(tmp_path)
    (tmp_path / "test_batch.bin").write_bytes(bytes(3000))
    with pytest.raises(TorchcapsError, match="cut short"):
        load_data(tmp_path / "test_batch.bin")


def write_affnist(path, images, labels, **options):
    path.parent.mkdir(exist_ok=True)
    record = {"image": images.reshape(len(images), -1).T, "label_int": labels[None], "note": "x"}
    savemat(path, {"affNISTdata": record}, **options)
    return path


@pytest.mark.parametrize("compressed", [True, False])
def test_affnist(tmp_path, compressed):
    images = noise(4, 40, 40)
    write_affnist(tmp_path / "training_batches" / "1.mat", images[:1], Y[:1])
    write_affnist(tmp_path / "training_batches" / "10.mat", images[3:], Y[3:])
    write_affnist(tmp_path / "training_batches" / "2.mat", images[1:3], Y[1:3])
    write_affnist(tmp_path / "test_batches" / "1.mat", images, Y, do_compression=compressed)
    data = load_data(tmp_path)
    assert_holds(data, "train", images)
    assert_holds(data, "test", images)


def test_bad_mat(tmp_path):
    path = write_affnist(tmp_path / "a.mat", noise(4), Y)
    good = path.read_bytes()
    packed = zlib.compress(struct.pack("<II", 14, 2**32 - 8))
    for content, cause in (
        (good[:-20], "cut short"),
        (good[:160] + struct.pack("<II", 10**5, 10**5) + good[168:], "damaged"),
        (good[:128] + struct.pack("<II", 15, len(packed)) + packed, "damaged"),
        (good[:124] + b"\0\2IM", "-v7"),
        (good.replace(b"label_int", b"label_out"), "no struct affNISTdata"),
    ):
        path.write_bytes(content)
        with pytest.raises(TorchcapsError, match=cause):
            load_data(path)
