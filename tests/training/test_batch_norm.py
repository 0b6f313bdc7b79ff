"""The statistics that are saved fit the weights that are saved, or have not changed at all."""

from types import MethodType

import numpy as np
import pytest
import torch
from support.runs import RECIPE, assert_same_weights, bars, before_step, interrupt, train_tiny
from torch import nn

from torchcaps import create_model, load, register_model
from torchcaps.training import evaluate, train
from torchcaps.training.distributed import Processes
from torchcaps.training.learner import Learner
from torchcaps.training.recipe import Recipe
from torchcaps.training.recipe_files import read_recipe

pytestmark = pytest.mark.filterwarnings("ignore::torchcaps.TorchcapsWarning")
MEASURED = {"batch_norm": "measured"}
PLAIN = MEASURED | {"validation": 0, "augmentation.shift": 0}


@pytest.fixture
def register():
    def own(stem, rates=None):
        @register_model("own")
        def build(shape, classes):
            network = nn.Sequential(stem(), nn.Flatten(), nn.Linear(200, classes))
            network.layer_rates = MethodType(lambda _: rates or {}, network)
            return network

    return own


def train_own(out, **settings):
    keywords = {"recipe": RECIPE, "epochs": 2, "batch_size": 16, "precision": "float32"}
    train("own", bars(), out=out, settings=PLAIN | settings, progress=False, **keywords)
    return load(out).network[0]


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_five_epochs_on_sixty_images_keep_what_they_learned(recipe, tmp_path):
    def fruit(count, seed):
        random = np.random.default_rng(seed)
        labels, images = np.arange(count) % 2, random.integers(0, 30, (count, 16, 16, 3), np.uint8)
        images[:, 3:12, 3:12] = np.array([(200, 40, 40), (20, 130, 50)])[labels, None, None]
        return images, labels

    options = {"stem_channels": 4}
    train(
        "cnn", fruit(60, 0), out=tmp_path, epochs=5, recipe=recipe, options=options, progress=False
    )
    assert evaluate(tmp_path, fruit(40, 1), progress=False)["accuracy"] > 0.9


@pytest.mark.parametrize("average", [0, 0.9])
@pytest.mark.parametrize(
    "norm",
    [
        lambda: nn.BatchNorm2d(2, momentum=0.01),
        lambda: nn.BatchNorm2d(2, momentum=None, affine=False),
        lambda: nn.SyncBatchNorm(2),
        lambda: nn.InstanceNorm2d(2, track_running_stats=True),
    ],
)
def test_the_statistics_are_those_of_the_saved_weights(norm, average, register, tmp_path):
    register(lambda: nn.Sequential(nn.Conv2d(1, 2, 3), nn.Dropout(0.5), norm()))
    convolution, _, saved = train_own(tmp_path, average=average, learning_rate=0.05)
    x = convolution(torch.tensor(bars()[0])[:, None] / 255).detach()
    torch.testing.assert_close(saved.running_mean, x.mean((0, 2, 3)))
    torch.testing.assert_close(saved.running_var, x.var((0, 2, 3)), rtol=0.05, atol=0)


@pytest.mark.parametrize("average", [0, 0.9])
@pytest.mark.parametrize("rates", [None, {"0": 0}])
def test_a_frozen_part_keeps_its_statistics(rates, average, register, tmp_path):
    def stem():
        layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.BatchNorm2d(2, affine=False)
        return nn.Sequential(*layers).requires_grad_(rates is not None)

    register(stem, rates)
    saved = train_own(tmp_path, average=average)[1:]
    torch.testing.assert_close(saved.state_dict(), stem()[1:].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("data", "keeps"),
    [
        (bars(9), True),
        (bars(48), False),
        (bars(9, classes="ab"), False),
        ((255 - bars(9)[0], bars(9)[1]), False),  # As from another scanner.
    ],
)
def test_a_few_more_cases_of_the_same_classes_rescale_nothing(data, keeps, tmp_path):
    first = load(train_tiny(tmp_path / "first", epochs=15, learning_rate=0.02))
    second = load(
        train_tiny(tmp_path / "second", data=data, init=tmp_path / "first", settings=MEASURED)
    )
    assert all(map(torch.equal, first.buffers(), second.buffers())) == keeps


def test_measuring_changes_no_step_of_the_training(tmp_path):
    runs = [
        train_tiny(tmp_path / name, "ar-capsnet", settings={"batch_norm": name})
        for name in ("measured", "running")
    ]
    measured, running = ([line["train_loss"] for line in run.metrics] for run in runs)
    assert measured == running
    assert runs[0].metrics[0]["validation_loss"] != runs[1].metrics[0]["validation_loss"]


@pytest.mark.parametrize("step", [2, 4, 8])
def test_resuming_measures_the_same(step, tmp_path):
    keywords = {"epochs": 3, "settings": MEASURED | {"average": 0.9, "keep": "last"}}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_step(patch.setattr, step, interrupt)
        train_tiny(tmp_path / "run", **keywords)
    resumed = train_tiny(tmp_path / "run", resume=True, **keywords)
    assert_same_weights(resumed, train_tiny(tmp_path / "whole", **keywords))


def test_the_papers_keep_their_running_means():
    assert read_recipe("paper", "ar-capsnet", {}).resolve().fitted(58_000).batch_norm == "running"


@pytest.mark.parametrize("trains", [False, True])
def test_a_step_sends_only_buffers_that_it_may_need(trains, register, monkeypatch):
    def stem():
        layers = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2))
        layers.register_buffer("codebook", torch.zeros(2) if trains else None)
        return layers

    register(stem)
    monkeypatch.setattr(
        "torchcaps.training.distributed.DistributedDataParallel", lambda model, **_: model
    )
    processes = Processes(torch.device("cpu"), 0, 2)
    learner = Learner(create_model("own", (1, 12, 12), 2), Recipe(), 0, "float32", processes)
    assert learner._wrapped.broadcast_buffers == trains
