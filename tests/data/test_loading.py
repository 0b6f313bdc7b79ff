import numpy as np
import pytest
import torch
from PIL import Image
from support.datasets import as_bytes, label_names, noise, write_class_folders
from torch.utils.data import IterableDataset, Subset, TensorDataset

from torchcaps import TorchcapsError, TorchcapsWarning
from torchcaps.data import Preprocessing, load_data

IMAGES = noise(4, 3, 8, 10)
LAST = IMAGES.transpose(0, 2, 3, 1)
LABELS = [7, 1, 7, 30]


class Stream(IterableDataset):
    def __iter__(self):
        return zip(map(Image.fromarray, LAST), LABELS, strict=True)


@pytest.mark.parametrize(
    "source",
    [
        (IMAGES, LABELS),
        (LAST, np.array(LABELS, float)[:, None]),
        (LAST / 255, np.array(LABELS).astype("S")),
        (IMAGES.astype(np.float32), np.array(LABELS, object)),
        (IMAGES.astype(np.uint16) * 257, LABELS),
        (IMAGES / 127.5 - 1, LABELS),
        (torch.tensor(IMAGES) / 255, torch.tensor(LABELS)),
        (list(map(Image.fromarray, LAST)), list(map(str, LABELS))),
        TensorDataset(torch.tensor(IMAGES) / 255, torch.tensor(LABELS)),
        Stream(),
        list(Stream()),
        {"Train": (IMAGES, LABELS), "test": None},
    ],
)
def test_python_sources_agree(source):
    data = load_data(source)
    assert (data.class_names, data.train.labels.tolist()) == (("1", "7", "30"), [1, 0, 1, 2])
    assert torch.equal(data.train.images(slice(None)), torch.tensor(IMAGES) / 255)


def test_a_dataset_names_its_classes():
    dataset = TensorDataset(torch.tensor(IMAGES), torch.tensor([0, 1, 1, 0]))
    dataset.classes = ["zebra", "ant"]
    assert label_names(load_data(Subset(dataset, [0, 2]))) == ["zebra", "ant"]


def test_one_hot_and_multi_hot_labels():
    assert load_data((IMAGES, np.eye(3)[[2, 0, 1, 0]])).train.labels.tolist() == [2, 0, 1, 0]
    data = load_data((IMAGES, [[1, 1], [0, 0], [0, 1], [1, 0]]))
    assert data.train.labels.dtype == torch.bool
    assert label_names(data) == ["0+1", "", "1", "0"]
    assert label_names(load_data((IMAGES, [["b", "a"], [], ["b"], ["a"]]))) == ["a+b", "", "b", "a"]
    assert load_data((IMAGES, LABELS), multi_label=True).train.labels.shape == (4, 3)


@pytest.mark.parametrize(("shape", "axes"), [((9, 6, 6), (0, 1, 2, 3)), ((6, 6, 9), (0, 3, 1, 2))])
def test_any_number_of_channels(shape, axes):
    images = noise(2, *shape)
    assert (as_bytes(load_data((images, [0, 1])).train) == images.transpose(axes)).all()


def test_an_open_layout_is_asked_for():
    cubes = noise(2, 6, 6, 6)
    with pytest.raises(TorchcapsError, match="channels_last"):
        load_data((cubes, [0, 1]))
    data = load_data((cubes, [0, 1]), channels_last=True)
    assert (as_bytes(data.train) == cubes.transpose(0, 3, 1, 2)).all()


def test_fine_and_unusual_scales_are_kept():
    values = np.random.default_rng(0).normal(size=(4, 1, 8, 8))
    data = load_data({"train": (values[:3], [0, 1, 0]), "test": (values[3:] * 1.2, [1])})
    low, high = values[:3].min(), values[:3].max()
    assert data.preprocessing.pixel_range == (low, high)
    expected = torch.tensor((values[3:] * 1.2 - low) / (high - low)).float()
    assert torch.equal(data.test.images([0]), expected)
    assert torch.equal(data.preprocessing(values[1]), data.train.images([1])[0])


@pytest.mark.parametrize("trained", [IMAGES, IMAGES / 255, IMAGES.astype("u2") * 257])
@pytest.mark.parametrize("given", [IMAGES, IMAGES / 255])
def test_the_usual_scales_stand_in_for_each_other(trained, given):
    run = load_data((trained, LABELS)).preprocessing
    assert (as_bytes(load_data((given, LABELS), preprocessing=run).train) == IMAGES).all()


@pytest.mark.parametrize(("dtype", "top"), [("u1", 255), ("u2", 65535), ("f4", 255), ("f4", 65535)])
def test_dark_frames_are_as_dark_on_their_own_as_among_bright_ones(dtype, top):
    frames = np.stack([np.full((8, 8), level, dtype) for level in (top, 1, 200)])
    data = load_data((frames, [0, 1, 1]))
    expected = torch.tensor([1, 200]) / top
    torch.testing.assert_close(data.train.images([1, 2])[:, 0, 0, 0], expected)
    for rows in ([1], [1, 2]):
        alone = load_data((frames[rows], rows), preprocessing=data.preprocessing)
        assert torch.equal(alone.train.images(slice(None)), data.train.images(rows))


def test_a_small_scale_gets_a_warning_and_an_option():
    images = noise(2) % 17
    with pytest.warns(TorchcapsWarning, match="pixel_range"):
        load_data((images, [0, 1]))
    data = load_data((images, [0, 1]), pixel_range=(0, 16))
    torch.testing.assert_close(data.train.images([0, 1])[:, 0], torch.tensor(images) / 16)


def test_large_pictures_are_shrunk_with_a_notice(caplog):
    with caplog.at_level("INFO", "torchcaps"):
        assert load_data((noise(1, 300, 600), [0])).preprocessing.shape == (1, 112, 224)
    assert "300×600 are shrunk to 112×224" in caplog.text
    assert load_data((noise(1, 300, 600), [0]), image_size=300).preprocessing.shape == (1, 300, 300)


def test_the_test_split_decides_nothing():
    train = (noise(4) / 255, LABELS)
    alone = load_data(train)
    data = load_data({"train": train, "test": (noise(2, 20, 30, 3), [30, 7])})
    assert (data.preprocessing, data.class_names) == (alone.preprocessing, alone.class_names)
    assert data.test.labels.tolist() == [2, 1]
    with pytest.raises(TorchcapsError, match="test split, index 1 has the label '5'"):
        load_data({"train": train, "test": (noise(2), [1, 5])})
    with pytest.raises(TorchcapsError, match="index 0 has 2 labels"):
        load_data({"train": (noise(2), [0, 1]), "test": (noise(1), [[1, 1]])})


def test_labels_are_matched_to_a_run_by_name():
    source = (IMAGES, ["cafe\u0301", "DOG", "07", "ant"])
    with pytest.warns(TorchcapsWarning, match="'DOG as dog', '07 as 7'"):
        data = load_data(source, class_names=["dog", "7", "bee", "ant", "café"])
    assert data.train.labels.tolist() == [4, 0, 1, 3]
    with pytest.raises(TorchcapsError, match="'A'"):
        load_data((IMAGES, list("aAaA")), class_names=["a", "b"])
    with pytest.warns(TorchcapsWarning, match="spelled alike"):
        assert load_data((IMAGES, list("aAaA"))).class_names == ("A", "a")


def test_evaluating_reads_no_training_file(tmp_path):
    write_class_folders(tmp_path / "test", LAST, "abba")
    (write_class_folders(tmp_path / "train", LAST, "abba") / "a" / "0.png").write_text("damaged")
    data = load_data(tmp_path, class_names=["b", "a"], preprocessing=Preprocessing((1, 4, 4)))
    images, labels = next(data.for_evaluation()[0].batches(9))
    assert (images.shape, labels.tolist()) == ((4, 1, 4, 4), [1, 1, 0, 0])
    with pytest.raises(TorchcapsError, match=r"0\.png"):
        data.train.images([0])


def test_loaded_data_is_reused_or_converted():
    data = load_data((IMAGES, LABELS))
    assert load_data(data, class_names=data.class_names) is data
    grey = Preprocessing((1, 4, 5), pixel_range=(-1, 1))
    other = load_data(data, class_names=["30", "7", "1"], preprocessing=grey)
    assert other.train.labels.tolist() == [1, 2, 1, 0]
    assert torch.equal(other.train.images([2])[0], grey(Image.fromarray(LAST[2])))


def test_a_path_wins_over_a_name(tmp_path, monkeypatch):
    write_class_folders(tmp_path / "mnist-sample", LAST, "abba")
    monkeypatch.chdir(tmp_path)
    assert load_data("mnist-sample").class_names == ("a", "b")


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("no/such", {}, "neither a path that exists nor one of mnist-sample"),
        ("", {}, "neither a path"),
        (IMAGES, {}, "need their labels"),
        (3, {}, "not int"),
        ((IMAGES, [0, 1]), {}, "4 inputs but 2 labels"),
        ((IMAGES[:0], []), {}, "no images"),
        ((IMAGES, [0, 1, 0.5, 1]), {}, "index 2.*'0.5'"),
        ((IMAGES, ["a", "b", np.nan, "a"]), {}, "index 2.*'nan'"),
        ((IMAGES, np.full((4, 2), 0.5)), {}, "must be 0 or 1"),
        ((np.where(IMAGES[2] == IMAGES, np.inf, 0)[1:], [0, 1, 1]), {}, "index .*infinite"),
        ((noise(2, 35), [0, 1]), {}, "35 pixels.*image_size"),
        ({"train": (IMAGES, LABELS), "dev": (IMAGES, LABELS)}, {}, "'dev'"),
        (TensorDataset(torch.ones(2, 4, 4)), {}, r"not \(image, label\)"),
        ((IMAGES, LABELS), {"image_size": 0}, "image_size"),
        ((IMAGES, LABELS), {"class_names": ["1", "1"]}, "different names"),
        ((IMAGES, LABELS), {"image_size": 9, "preprocessing": Preprocessing((1, 4, 4))}, "run's"),
    ],
)
def test_mistakes_are_named(source, options, cause):
    with pytest.raises(TorchcapsError, match=cause):
        load_data(source, **options)
