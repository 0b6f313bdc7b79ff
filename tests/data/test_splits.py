import numpy as np
import pytest
import torch
from support.datasets import as_bytes, noise

from torchcaps.data import load_data


def names(split):
    return {split.name(index) for index in range(len(split))}


def test_the_sample_is_balanced_real_digits():
    data = load_data("mnist-sample")
    assert data.class_names == tuple("0123456789")
    assert data.train.labels.bincount().tolist() == [400] * 10
    assert data.test.labels.bincount().tolist() == [100] * 10
    assert data.train.labels[:5].tolist() == [5, 0, 4, 1, 9]
    assert as_bytes(data.train)[0].sum() == 27525  # MNIST's first digit
    assert (data.preprocessing.shape, data.preprocessing.background) == ((1, 28, 28), "dark")


def test_indexing_subsets_and_batches():
    images = noise(11)
    split = load_data((images, np.arange(11))).train
    everything = torch.tensor(images)[:, None] / 255
    for rows in (torch.tensor([3, 3, 0]), np.array([-1]), slice(2, 9, 3), []):
        assert torch.equal(split.images(rows), everything[rows])
    inner = split.subset([9, 4, 7]).subset(slice(1, None))
    assert (inner.labels.tolist(), inner.name(1)) == ([4, 7], "index 7")
    assert torch.equal(inner.images([0]), everything[[4]])
    batches = list(split.batches(10))
    assert [labels.tolist() for _, labels in batches] == [list(range(10)), [10]]
    assert torch.equal(torch.cat([batch for batch, _ in batches]), everything)
    with pytest.raises(IndexError):
        split.images([11])


@pytest.mark.parametrize("scale", [1, 256.5])
def test_returned_images_are_copies(scale):
    split = load_data((noise(2) / scale, [0, 1])).train
    split.images(slice(None)).zero_()
    assert split.images(slice(None)).sum() > 0


def test_validation_is_stratified_seeded_and_disjoint():
    data = load_data((noise(151), np.repeat([0, 1, 2], [100, 50, 1])))
    held = data.with_validation(0.2, seed=1)
    assert held.validation.labels.bincount(minlength=3).tolist() == [20, 10, 0]
    assert names(held.train) == names(data.train) - names(held.validation)
    assert names(data.with_validation(0.2, seed=1).validation) == names(held.validation)
    assert names(data.with_validation(0.2, seed=2).validation) != names(held.validation)
    assert data.with_validation(0.2, seed=1, limit=9).validation.labels.bincount().tolist() == [
        6,
        3,
    ]
    assert held.with_validation(0.5, seed=0) is held


def test_every_class_keeps_a_training_image():
    held = load_data((noise(7), [0, 0, 0, 1, 1, 2, 3])).with_validation(0.99, seed=0)
    assert held.train.labels.tolist() == [0, 1, 2, 3]
    assert load_data((noise(2), [0, 1])).with_validation(0.5, seed=0).validation is None
    table = np.array([[1, 0, 0]] * 8 + [[1, 1, 0], [1, 0, 1], [0, 0, 0]])
    for seed in range(5):
        held = load_data((noise(11), table)).with_validation(0.9, seed=seed)
        assert held.train.labels.any(0).all() and len(held.validation) >= 8


def test_the_fingerprint_follows_training_content_only():
    images, labels = noise(6), np.arange(6) % 2
    changed = images.copy()
    changed[4, 7, 7] ^= 1

    def fingerprint(**splits):
        return load_data({"train": (images, labels), **splits}).fingerprint()

    assert fingerprint() == fingerprint(test=(255 - images, labels[::-1]))
    different = [
        fingerprint(),
        fingerprint(train=(changed, labels)),
        fingerprint(train=(images, labels[::-1])),
        fingerprint(train=(images, labels + 1)),
        fingerprint(validation=(images, labels)),
        fingerprint(validation=(changed, labels)),
    ]
    assert len(set(different)) == len(different)


def test_evaluation_takes_the_test_split_or_else_everything():
    images = noise(5)
    train, other = (images[:3], [0, 1, 0]), (images[3:], [1, 1])
    data = load_data({"train": train, "test": other})
    assert data.for_evaluation() == (data.test, False)
    split, includes_training = load_data({"train": train, "val": other}).for_evaluation()
    assert includes_training and split.labels.tolist() == [0, 1, 0, 1, 1]
    assert (as_bytes(split.subset([4, 0, 3]))[:, 0] == images[[4, 0, 3]]).all()
