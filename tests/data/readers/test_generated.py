import hashlib

import numpy as np
import pytest
import torch

from torchcaps import TorchcapsError
from torchcaps.data import Preprocessing, load_data
from torchcaps.data.sources.opening import can_open

ALL = slice(None)


def marked(tmp_path, count=200, rows=slice(4, 24), columns=slice(4, 24)):
    """A source of rectangles. Each has its own brightness: even in training, odd in the test."""
    arrays = {}
    for split, first in (("train", 2), ("test", 1)):
        images = np.zeros((count // 2, 28, 28), np.uint8)
        images[:, rows, columns] = np.arange(first, count + 1, 2)[:, None, None]
        arrays |= {f"x_{split}": images, f"y_{split}": np.arange(count // 2) % 3}
    np.savez(tmp_path / "marked.npz", **arrays)
    return tmp_path / "marked.npz"


def brightness(images):
    return (images.flatten(-3).amax(-1) * 255).round().long()


def corners(images):
    ink = images.flatten(0, -3) > 0
    return ink.any(2).int().argmax(1), ink.any(1).int().argmax(1)


def test_multimnist_adds_two_shifted_digits_of_different_classes(tmp_path):
    train = load_data(f"multimnist:{marked(tmp_path)}").train
    images, labels, objects, targets = train.draw(list(range(90)) * 10, seed=0)
    assert (images.shape[1:], images.max()) == ((1, 36, 36), 1)
    assert torch.equal(images, targets.sum(1).clamp(max=1))
    assert torch.equal(objects, (brightness(targets) // 2 - 1) % 3)
    assert torch.equal(labels, torch.eye(3)[objects].sum(1) == 1) and (labels.sum(1) == 2).all()
    assert ((targets > 0).flatten(2).sum(2) == 400).all()
    top, left = corners(targets)
    assert set(zip(top.tolist(), left.tolist(), strict=True)) == {
        (y, x) for y in range(4, 13) for x in range(4, 13)
    }


def test_the_stored_pairs_have_their_own_labels(tmp_path):
    test = load_data(f"multimnist:{marked(tmp_path, 60)}").test
    checked = 0
    for image, labels in zip((test.images(ALL) * 255).round().long(), test.labels, strict=True):
        if len(levels := image.unique()) == 4:  # Black, each digit, and their sum.
            assert labels.nonzero()[:, 0].tolist() == sorted((levels[1:3] // 2 % 3).tolist())
            checked += 1
    assert checked > 20


@pytest.mark.parametrize("name", ["multimnist", "generated-affnist"])
def test_no_digit_serves_two_splits(name, tmp_path):
    data = load_data(f"{name}:{marked(tmp_path)}")
    seen = []
    for split in (data.train, data.validation, data.test):
        drawn = split.draw(ALL, seed=0)
        pieces = drawn.images if drawn.targets is None else drawn.targets
        seen.append(set(brightness(pieces).flatten().tolist()))
    assert [len(each) for each in seen] == [90, 10, 100] and len(set.union(*seen)) == 200


def test_affnist_only_moves_the_digits_that_train_or_choose_a_model(tmp_path):
    data = load_data(f"generated-affnist:{marked(tmp_path)}")
    drawn = data.train.draw(list(range(90)) * 5, seed=0)
    assert torch.equal(drawn.labels, (brightness(drawn.images) // 2 - 1) % 3)
    assert drawn.objects is drawn.targets is None
    assert [set(side.tolist()) for side in corners(drawn.images)] == [set(range(21))] * 2
    for images in (drawn.images, data.train.images(ALL), data.validation.images(ALL)):
        whole = images == images.amax((1, 2, 3), keepdim=True)
        assert images.shape[1:] == (1, 40, 40) and (whole.sum((1, 2, 3)) == 400).all()


def test_affnists_test_digits_span_the_ranges_and_stay_in_frame(tmp_path):
    def warps(**rectangle):
        test = load_data(f"generated-affnist:{marked(tmp_path, **rectangle)}").test
        images = test.draw([99] * 1500, seed=0).images[:, 0] * (255 / 199)
        places = torch.cartesian_prod(torch.arange(40.0), torch.arange(40.0))
        axes = [
            torch.linalg.eigh(places.T.cov(aweights=each.flatten()))[1][:, 1] for each in images
        ]
        return images.sum((1, 2)), torch.stack(axes)

    area, _ = warps()
    assert 0.63 < area.min() / 400 < 0.68 and 1.38 < area.max() / 400 < 1.45
    assert area.mean() / 400 == pytest.approx(1, abs=0.015)
    _, along = warps(rows=slice(13, 15))  # Only the rotation tilts a level line.
    assert 19 < (along[:, 0] / along[:, 1]).atan().rad2deg().abs().max() < 20.5
    _, along = warps(columns=slice(13, 15))  # The shear adds up to atan(0.2) to an upright one.
    assert 29 < (along[:, 1] / along[:, 0]).atan().rad2deg().abs().max() < 32


def test_the_test_sets_never_change():
    pairs = load_data("multimnist:mnist-sample").test
    content = (pairs.images(ALL) * 255).round().byte().numpy().tobytes()
    assert (
        hashlib.sha256(content + pairs.labels.numpy().tobytes()).hexdigest()[:16]
        == "b9e6cb15c167daad"
    )
    images = load_data("generated-affnist:mnist-sample").test.images(ALL).double()
    weights = torch.rand(images.shape, generator=torch.Generator().manual_seed(0))
    assert (images * weights).sum().item() == pytest.approx(48362.07, abs=0.1)


def test_draws_follow_the_seed_the_subset_and_a_runs_settings(tmp_path):
    source = f"multimnist:{marked(tmp_path)}"
    data = load_data(source)
    first = data.train.draw([5, 7], seed=1)
    torch.testing.assert_close(data.train.subset([7, 0, 5]).draw([2, 0], seed=1), first)
    assert not torch.equal(data.train.draw([5, 7], seed=2).images, first.images)
    settings = {"class_names": ["2", "1", "0"], "preprocessing": Preprocessing((3, 18, 18))}
    for other in (load_data(source, **settings), load_data(data, **settings)):
        drawn = other.train.draw([5, 7], seed=1)
        assert torch.equal(drawn.objects, 2 - first.objects)
        assert drawn.targets.shape == (2, 2, 3, 18, 18)
        assert float(drawn.targets.mean() / first.targets.mean()) == pytest.approx(1, rel=0.02)


def test_other_data_is_drawn_as_it_is_stored(tmp_path):
    train = load_data(marked(tmp_path)).train
    assert not train.is_generated
    expected = (train.images([3, 1]), train.labels[[3, 1]], None, None)
    torch.testing.assert_close(tuple(train.draw([3, 1], seed=0)), expected)


def test_the_plain_name_is_made_from_mnist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mnist").mkdir()
    for key, array in np.load(marked(tmp_path)).items():
        np.save(tmp_path / "mnist" / key, array)
    assert load_data("MultiMNIST").fingerprint() == load_data("multimnist:marked.npz").fingerprint()
    assert can_open("multimnist") and can_open("multimnist:marked.npz")
    assert not can_open("multimnist:absent")


@pytest.mark.parametrize(
    ("shape", "labels", "message"),
    [
        ((40, 20, 20), np.arange(40) % 2, "28×28 with one label each, but .* has 1×20×20"),
        ((40, 28, 28), np.ones((40, 2), bool), "has several labels"),
        ((40, 28, 28), np.zeros(40, int), "two classes or more"),
        ((4, 28, 28), np.arange(4), "validation split of multimnist needs digits"),
    ],
)
def test_an_unfit_source_is_named(shape, labels, message, tmp_path):
    np.savez(tmp_path / "source.npz", x=np.full(shape, 255, np.uint8), y=labels)
    with pytest.raises(TorchcapsError, match=message):
        load_data(f"multimnist:{tmp_path / 'source.npz'}")
