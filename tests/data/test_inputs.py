"""What `predict` reads: one item for each picture, row or file, as training would read it."""

import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from support.datasets import noise, save_picture, waves, write_table
from support.medical import write_nifti

from torchcaps import TorchcapsError, TorchcapsWarning
from torchcaps.data import Preprocessing, load_data
from torchcaps.data.inputs import Inputs

DIGITS = Preprocessing((1, 28, 28))


def stacked(*arguments, **options):
    return torch.stack([item.values for item in Inputs(*arguments, **options)])


@pytest.mark.parametrize(
    ("dims", "batch"),
    [
        (2, noise(5, 784)),
        (2, noise(5, 28, 28) / 255),
        (2, noise(2, 28, 28) % 2),
        (2, noise(5, 28, 28, 3)),
        (1, waves(5)),
        (1, waves(5, 3)),
        (3, noise(5, 6, 7, 8)),
        (3, noise(5, 2, 6, 7, 8) * 3.0),
    ],
    ids=lambda value: str(getattr(value, "shape", value)),
)
def test_a_batch_is_read_as_training_reads_it(dims, batch, tmp_path):
    data = load_data((batch, np.arange(len(batch))), dims=dims)
    np.save(tmp_path / "x.npy", batch)
    np.savez(tmp_path / "set.npz", x_train=batch[:1], x_test=batch, y_test=np.arange(len(batch)))
    for source in (batch, torch.from_numpy(batch), tmp_path / "x.npy", tmp_path / "set.npz"):
        assert torch.equal(stacked(source, data.preprocessing), data.train.images(slice(None)))


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        ((1, 28, 28), (784,)),
        ((1, 28, 28), (100, 60)),
        ((1, 28, 28), (100, 60, 3)),
        ((1, 28, 28), (1, 28, 28)),
        ((3, 8, 8), (3, 20, 20)),
        ((1, 40), (50,)),
        ((1, 40), (50, 1)),
        ((3, 40), (50, 3)),
        ((1, 4, 4, 4), (5, 6, 7)),
        ((2, 4, 4, 4), (2, 5, 6, 7)),
    ],
)
def test_an_array_of_one_input_gives_one_item(model, shape):
    (item,) = Inputs(np.zeros(shape), Preprocessing(model))
    assert (item.values.shape, item.name, item.path) == (model, "index 0", None)


def test_items_are_named_by_file_and_row(tmp_path):
    np.save(tmp_path / "x.npy", noise(2, 28, 28))
    picture = save_picture(tmp_path / "in" / "a.png", noise(1)[0])
    sources = [picture.parent, Image.new("L", (9, 9)), tmp_path / "x.npy"]
    assert [item.name for item in Inputs(sources, DIGITS)] == [
        str(picture),
        "index 1",
        *(f"{tmp_path / 'x.npy'}, index {n}" for n in (0, 1)),
    ]


def test_memory_stays_flat(tmp_path):
    def peak(count):
        np.save(tmp_path / "x.npy", np.ones((count, 16, 32, 32), np.uint8))
        tracemalloc.start()
        assert sum(1 for _ in Inputs(tmp_path / "x.npy", Preprocessing((1, 4, 4, 4)))) == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(800) < 1.5 * peak(200)


@pytest.mark.parametrize(
    ("name", "headings", "arrange"),
    [
        ("Beats_TEST.tsv", [], lambda label, row: [label, *row]),
        ("first.tsv", [], lambda label, row: [label, *row]),
        ("last.tsv", [], lambda label, row: [*row, f"{label}.0"]),
        ("plain.tsv", [], lambda label, row: row),
        ("named.tsv", [["id", "class", *map("t{}".format, range(40))]], lambda n, r: [n, n, *r]),
        ("unknown.tsv", [[*map("t{}".format, range(40)), "age"]], lambda n, r: [*r, n]),
    ],
)
@pytest.mark.parametrize("length", [40, 25])
@pytest.mark.parametrize("count", [1, 6])
def test_a_label_is_never_taken_for_a_sample(name, headings, arrange, length, count, tmp_path):
    signals, settings = waves(count), Preprocessing((1, length))
    rows = [arrange(str(n % 2), list(map(str, row))) for n, row in enumerate(signals)]
    path = write_table(tmp_path / name, [*headings, *rows], "\t")
    items = list(Inputs(path, settings, class_names=["0", "1"]))
    assert [item.row for item in items] == [f"row {n + 1 + len(headings)}" for n in range(count)]
    assert torch.equal(torch.stack([item.values for item in items]), stacked(signals, settings))


def test_a_last_sample_of_zero_is_not_taken_for_a_label(tmp_path):
    signals, settings = waves(6), Preprocessing((1, 40))
    signals[:, -1] = 0
    np.savetxt(tmp_path / "t.csv", signals, delimiter=",")
    found = stacked(tmp_path / "t.csv", settings, class_names=["0", "1"])
    assert torch.equal(found, stacked(signals, settings))


def test_each_recording_and_each_volume_is_one_item(tmp_path):
    (signal,), volume = waves(1, 2), noise(1, 4, 5, 6)[0]
    (tmp_path / "in").mkdir()
    np.savetxt(tmp_path / "in/a.csv", np.c_[range(40), signal.T], delimiter=",", header="time,x,y")
    np.savetxt(tmp_path / "in/b.csv", signal, delimiter=",")
    np.save(tmp_path / "in/c.npy", signal.T)
    expected = torch.tensor(signal).float().expand(3, 2, 40)
    assert torch.equal(stacked(tmp_path / "in", Preprocessing((2, 40))), expected)
    with pytest.raises(TorchcapsError, match=r"a\.csv has 2 channels, but 1 are needed"):
        stacked(tmp_path / "in/a.csv", Preprocessing((1, 40)))
    write_nifti(tmp_path / "scans/a.nii.gz", volume, "LPS")
    found = stacked(tmp_path / "scans", Preprocessing((1, 4, 5, 6)))
    assert torch.equal(found, torch.tensor(volume[None, None]) / 255)


def test_damaged_files_are_all_named_or_skipped(tmp_path):
    for name in "ad":
        save_picture(tmp_path / f"{name}.png", noise(1)[0])
    for name in "bc":
        (tmp_path / f"{name}.png").write_bytes(b"no picture")
    with pytest.raises(TorchcapsError, match=r"2 images cannot be read.*b\.png.*c\.png"):
        stacked(tmp_path, DIGITS)
    with pytest.warns(TorchcapsWarning, match="skipped 2 images"):
        names = [item.path.name for item in Inputs(tmp_path, DIGITS, skip_damaged=True)]
    assert names == ["a.png", "d.png"]
    with pytest.raises(TorchcapsError, match="nothing can be read"):
        stacked([tmp_path / "b.png", tmp_path / "c.png"], DIGITS, skip_damaged=True)


def test_a_file_of_other_axes_is_refused_with_its_shape_and_the_flag(tmp_path):
    scan = write_nifti(tmp_path / "a.nii.gz", noise(1, 4, 5, 6)[0])
    picture = save_picture(tmp_path / "a.png", noise(1, 5, 6)[0])
    with pytest.raises(TorchcapsError, match=r"shape \(6, 5, 4\).*--dims 3"):
        stacked(scan, DIGITS)
    for shape in ((1, 40), (1, 4, 4, 4)):
        with pytest.raises(TorchcapsError, match=r"shape \(5, 6\).*--dims 2"):
            stacked(picture, Preprocessing(shape))


def test_the_ink_is_found_in_a_batch_of_the_models_shape():
    batch, settings = np.zeros((2, 28, 28), np.uint8), Preprocessing((1, 28, 28), fit="content")
    batch[:, 2:10, 3:5] = 255
    framed = stacked(batch, settings)
    assert framed[:, 0, 14, 14].all() and torch.equal(framed, stacked(list(batch), settings))


@pytest.mark.parametrize(
    "settings",
    [
        Preprocessing((2, 9), mean=(0.3, 7), deviation=(0.7, 3)),
        Preprocessing((2, 5, 6), pixel_range=(3, 100), clip=False),
        Preprocessing((2, 5, 6, 7), pixel_range=(3, 100), clip=False),
    ],
    ids=["signals", "images", "volumes"],
)
def test_a_batch_that_only_needs_scaling_is_converted_at_once(settings, monkeypatch):
    batch = noise(4, *settings.shape).astype(np.float32)
    expected = torch.stack([settings(each) for each in batch])
    with monkeypatch.context() as patch:
        patch.delattr(Preprocessing, "apply")
        assert torch.equal(stacked(batch, settings), expected)
    batch[2, 0, 1] = np.inf if settings.dims == 3 else np.nan
    with pytest.raises(TorchcapsError, match=r"index 2 .*NaN"):
        stacked(batch, settings)
