import os
import tracemalloc

import numpy as np
import pytest
import torch
from support.datasets import as_bytes, noise, save_picture, write_class_folders, write_idx

from torchcaps import TorchcapsError
from torchcaps.data import Preprocessing, load_data, manifest
from torchcaps.data.decoding import Decoder
from torchcaps.data.spool import Spool

IMAGES = noise(6)


@pytest.fixture(autouse=True)
def nothing_fits_in_memory(monkeypatch, own_cache):
    monkeypatch.setenv("TORCHCAPS_DATA_MEMORY_MB", "0")


def cached(folder):
    return sorted(folder.rglob("*-*"))


def test_the_cache_is_used_again(tmp_path, own_cache):
    first = load_data(write_class_folders(tmp_path, IMAGES, "aaabbb"))
    (path,) = cached(own_cache)
    assert path.read_bytes() == IMAGES.tobytes()
    assert (as_bytes(first.train.subset([5, 0]))[:, 0] == IMAGES[[5, 0]]).all()
    path.write_bytes(bytes(IMAGES.size))
    assert not as_bytes(load_data(tmp_path).train).any()


def test_the_cache_is_never_stale(tmp_path, own_cache):
    write_class_folders(tmp_path, IMAGES, "aaabbb", ".bmp")
    before, path = load_data(tmp_path), tmp_path / "b" / "5.bmp"
    times = path.stat()
    while path.stat().st_ctime_ns == times.st_ctime_ns:
        save_picture(path, IMAGES[0])  # the same size and, below, the same time
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert (as_bytes(load_data(tmp_path).train)[5, 0] == IMAGES[0]).all()
    assert len(cached(own_cache)) == 1
    assert (as_bytes(before.train)[5, 0] == IMAGES[5]).all()

    (tmp_path / "a").rename(tmp_path / "c")
    assert (as_bytes(load_data(tmp_path).train)[0, 0] == IMAGES[3]).all()
    assert as_bytes(load_data(tmp_path, image_size=4).train).shape == (6, 1, 4, 4)


def test_a_cut_cache_is_made_again(tmp_path, own_cache):
    load_data(write_idx(tmp_path, IMAGES, np.arange(6)))
    cached(own_cache)[0].write_bytes(b"cut")
    assert (as_bytes(load_data(tmp_path).train)[:, 0] == IMAGES).all()


@pytest.mark.parametrize(
    ("failure", "seen"),
    [
        (OSError(28, "No space left on device"), TorchcapsError),
        (KeyboardInterrupt, KeyboardInterrupt),
    ],
)
def test_an_interrupted_cache_leaves_nothing(tmp_path, own_cache, monkeypatch, failure, seen):
    def converted(self, manifest, settings):
        yield 0, IMAGES[:3, None]
        raise failure

    monkeypatch.setattr(Decoder, "converted", converted)
    with pytest.raises(seen):
        load_data(write_idx(tmp_path, IMAGES, np.arange(6)))
    assert cached(own_cache) == []


def test_an_unusable_cache_folder_is_explained(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCHCAPS_CACHE", str(tmp_path / "file"))
    with pytest.raises(TorchcapsError, match="TORCHCAPS_CACHE"):
        load_data((IMAGES, np.arange(6)))


def test_python_sources_and_late_fractions(own_cache):
    images = torch.tensor(IMAGES)[:, None] / 255
    images[5, 0, 0, 0] = 0.123
    data = load_data(torch.utils.data.TensorDataset(images, torch.arange(6)))
    assert torch.equal(data.train.images(slice(None)), images)
    assert cached(own_cache) == []


def test_a_set_is_never_in_memory_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "CHUNK_VALUES", 2**14)
    images = noise(2000, 64, 64)
    write_idx(tmp_path, images, np.arange(2000) % 2, zipped=False)
    tracemalloc.start()
    try:
        data = load_data(tmp_path)
        data.fingerprint()
        count = sum(len(batch) for batch, _ in data.train.batches(16))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 2000 and peak < images.nbytes / 4


def test_a_spool_keeps_unlike_arrays_as_it_moves_to_disk(monkeypatch):
    monkeypatch.setenv("TORCHCAPS_DATA_MEMORY_MB", "1")
    arrays = [IMAGES[0], IMAGES[1], IMAGES / 2, noise(9, 200, 200), IMAGES[2]]
    spool = Spool()
    for count, array in enumerate(arrays, 1):
        spool.append(array)
        assert np.array_equal(spool[0], arrays[0]) and spool.shape(count - 1) == array.shape
    assert all(np.array_equal(*pair) for pair in zip(spool, arrays, strict=True))


@pytest.mark.parametrize("shape", [(2, 900), (2, 30, 30)])
def test_an_estimators_array_is_not_copied(shape, own_cache):
    inputs, settings = noise(500, *shape) * 2.0, Preprocessing(shape, clip=False)
    data = load_data((inputs, np.arange(500) % 2), preprocessing=settings, channels_last=False)
    assert torch.equal(data.train.images([7])[0], settings(inputs[7]))
    assert not (own_cache / "converted").exists()


def test_beyond_its_bound_the_cache_drops_what_other_processes_left(
    tmp_path, own_cache, monkeypatch
):
    monkeypatch.setenv("TORCHCAPS_CACHE_MB", "0")
    (own_cache / "converted").mkdir(parents=True)
    (stale := own_cache / "converted/a-b.float32").write_bytes(bytes(9))
    for name in "ab":
        (tmp_path / name).mkdir()
        load_data(write_idx(tmp_path / name, IMAGES, np.arange(6)))
    assert not stale.exists() and len(cached(own_cache)) == 2
