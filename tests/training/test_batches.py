import numpy as np
import pytest
import torch
from support.runs import TINY

from torchcaps import create_model, ops
from torchcaps.data import load_data
from torchcaps.training import batches
from torchcaps.training.batches import Batches, epoch_rows
from torchcaps.training.distributed import Processes
from torchcaps.training.learner import Learner
from torchcaps.training.recipe import Augmentation, Recipe

CPU = torch.device("cpu")


def numbered(count):
    """Each image's pixels hold its index."""
    images = np.arange(count, dtype=np.uint8)[:, None, None].repeat(6, 1).repeat(6, 2)
    return load_data((images, np.arange(count) % 2), pixel_range=(0, 255)).train


def noise(count):
    images = np.random.RandomState(0).randint(0, 256, (count, 6, 6), np.uint8)
    return load_data((images, np.arange(count) % 2)).train


def indices(batch):
    return (batch.images[: batch.counted, 0, 0, 0] * 255).round().long().tolist()


@pytest.mark.parametrize(("batch_size", "sizes"), [(100, [51, 50]), (1, [1] * 101), (500, [101])])
def test_every_image_comes_once_with_its_label(batch_size, sizes):
    source = Batches(numbered(101), Recipe(batch_size=batch_size, balance=0.5), 0, Processes(CPU))
    epoch = list(source.rest_of_epoch(0))
    assert [batch.total for batch in epoch] == sizes
    seen = [index for batch in epoch for index in indices(batch)]
    assert sorted(seen) == list(range(101))
    assert torch.cat([batch.labels for batch in epoch]).tolist() == [index % 2 for index in seen]
    assert seen != [index for batch in source.rest_of_epoch(len(sizes)) for index in indices(batch)]


@pytest.mark.parametrize("size", [2, 3, 7])
def test_processes_share_out_the_batches_of_one_process(size):
    split, recipe = noise(11), Recipe(batch_size=6, augmentation=Augmentation(shift=2, flip=True))
    alone = Batches(split, recipe, 0, Processes(CPU)).rest_of_epoch(0)
    ranks = [
        Batches(split, recipe, 0, Processes(CPU, r, size)).rest_of_epoch(0) for r in range(size)
    ]
    for whole, *parts in zip(alone, *ranks, strict=True):
        assert torch.equal(torch.cat([part.images[: part.counted] for part in parts]), whole.images)
        assert parts[0].counted > 0 and all(len(part.images) > 0 for part in parts)


def test_images_kept_on_the_device_give_the_same_batches(monkeypatch):
    split, recipe = noise(20), Recipe(batch_size=8, augmentation=Augmentation(shift=1))
    streamed = list(Batches(split, recipe, 0, Processes(CPU)).rest_of_epoch(0))
    monkeypatch.setattr(batches, "fits_on", lambda *_: True)
    resident = Batches(split, recipe, 0, Processes(CPU))
    monkeypatch.setattr(type(split), "images", None)
    torch.testing.assert_close(list(resident.rest_of_epoch(0)), streamed, rtol=0, atol=0)


def test_rare_classes_are_repeated():
    labels = torch.tensor([0] * 100 + [1] * 30 + [2] * 4)
    assert labels[epoch_rows(labels, 0.5)].bincount().tolist() == [100, 30, 20]
    assert labels[epoch_rows(labels, 1.0)].bincount().tolist() == [100, 90, 100]
    assert epoch_rows(labels, 0.0).tolist() == list(range(134))
    several = torch.tensor([[1, 0]] * 8 + [[1, 1], [0, 0]], dtype=torch.bool)
    assert epoch_rows(several, 0.5).bincount().tolist() == [1] * 8 + [3, 1]


@pytest.fixture(scope="module")
def pairs():
    return load_data("multimnist:mnist-sample").train.subset(slice(6))


def test_generated_images_are_new_in_each_epoch_and_their_targets_move_with_them(pairs):
    recipe = Recipe(augmentation=Augmentation(shift=3, flip=True))
    source = Batches(pairs, recipe, 0, Processes(CPU))
    (first,), (again,), (second,) = (source.rest_of_epoch(step) for step in (0, 0, 1))
    assert torch.equal(first.images, first.targets.sum(1).clamp(max=1))
    assert first.labels.gather(1, first.objects).all()
    torch.testing.assert_close(again, first)
    assert sorted(first.objects.tolist()) != sorted(second.objects.tolist())
    parts = [next(Batches(pairs, recipe, 0, Processes(CPU, r, 2)).rest_of_epoch(0)) for r in (0, 1)]
    for field in ("images", "labels", "objects", "targets"):
        assert torch.equal(torch.cat([getattr(p, field) for p in parts]), getattr(first, field))


def test_each_object_is_reconstructed_from_its_own_capsule(pairs):
    model = create_model("capsnet", (1, 36, 36), **TINY["capsnet"])
    (batch,) = Batches(pairs, Recipe(), 0, Processes(CPU)).rest_of_epoch(0)
    out = model(batch.images)
    pictures = torch.stack([model.decode(out.capsules, each) for each in batch.objects.T], dim=1)
    error = (pictures - batch.targets).square().sum()
    expected = 6 * ops.margin_loss(out.scores, batch.labels) + 0.0005 * error
    model.multi_label = True
    loss, _ = Learner(model, Recipe(), 0, "float32", Processes(CPU)).step(batch, 0, 1e-3)
    torch.testing.assert_close(loss, expected)
