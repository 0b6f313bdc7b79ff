"""A user's own module, through every door that the built-in networks use."""

import json
import math
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support.runs import RECIPE, assert_same_weights, bars, before_step, interrupt, save_bars
from torch import nn

import torchcaps
from torchcaps import TorchcapsError, cli, create_model, load, plugins, register_model, save
from torchcaps.checkpoint import read_run
from torchcaps.models import Output, list_models, registry
from torchcaps.training import evaluate, predict, train

EXAMPLE = Path(__file__).parents[2] / "examples/own_network.py"
LEARN = {"epochs": 8, "batch_size": 8, "learning_rate": 0.02, "recipe": RECIPE, "progress": False}


class Capsules(nn.Module):
    def __init__(self, input_shape, num_classes, *, size=4):
        super().__init__()
        self.linear, self.size = nn.Linear(math.prod(input_shape), num_classes * size), size

    def forward(self, images):
        return torchcaps.ops.squash(self.linear(images.flatten(1)).unflatten(1, (-1, self.size)))


class Decoded(Capsules):
    def __init__(self, input_shape, num_classes):
        super().__init__(input_shape, num_classes)
        self.decoder = torchcaps.nn.MaskedDecoder(num_classes, 4, input_shape, hidden=(8,))

    def forward(self, images, labels=None):
        v = super().forward(images)
        return Output(v.norm(dim=2), v, None if labels is None else self.decoder(v, labels))


def untidy(input_shape, num_classes, *, width=8, mode="007", rate=0, steps=(1, 2), kind=nn.ReLU):
    """Lazy, tied, frozen and unused weights, as people's networks have."""
    tied, twin = nn.Linear(width, width), nn.Linear(width, width)
    twin.weight = tied.weight
    tied.bias.requires_grad_(False)
    last = nn.Linear(width, num_classes)
    last.unused = nn.Conv2d(1, 1, 1)
    first = nn.Conv2d(input_shape[0], 2, 3)
    return nn.Sequential(first, kind(), nn.Flatten(), nn.LazyLinear(width), tied, twin, last)


@pytest.fixture(autouse=True)
def _registered(_own_registries, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for build in (Capsules, Decoded, untidy):
        register_model(build.__name__.lower())(build)


@pytest.mark.parametrize("name", ["capsules", "decoded", "untidy"])
def test_it_learns_resumes_and_answers(name, tmp_path):
    keywords = LEARN | {"settings": {"optimizer": "muon", "average": 0.5}, "precision": "float32"}
    run = train(name, bars(), out=tmp_path / "whole", **keywords)
    images, labels = bars(30, seed=1)
    assert evaluate(run, {"test": (images, labels)})["accuracy"] == 1
    assert [each["label"] for each in predict(run, list(images))] == labels.tolist()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_step(patch.setattr, 9, interrupt)
        train(name, bars(), out=tmp_path / "run", **keywords)
    assert_same_weights(train(name, bars(), out=tmp_path / "run", resume=True, **keywords), run)


def test_what_the_module_returns_decides_scores_and_loss():
    images, labels = torch.rand(3, 1, 28, 28), torch.arange(3)
    out = create_model("capsules")(images)
    torch.testing.assert_close(out.scores, out.capsules.norm(dim=2))
    expected = torchcaps.ops.margin_loss(out.scores, labels)
    torch.testing.assert_close(torchcaps.capsule_loss(out, images, labels), expected)
    model = create_model("untidy")
    expected = nn.functional.cross_entropy(model.network(images), labels)
    torch.testing.assert_close(torchcaps.capsule_loss(model(images), images, labels), expected)
    model.multi_label = True
    torch.testing.assert_close(model(images).scores, model.network(images).sigmoid())
    model = create_model("decoded")
    out = model(images, labels)
    torch.testing.assert_close(model.decode(out.capsules, labels), out.reconstruction)


def test_options_come_from_the_command_line_as_their_own_types(tmp_path):
    data = save_bars(tmp_path / "bars.npz")
    options = [f"--option={pair}" for pair in ("width=3", "mode=1.50", "rate=0.5", "steps=4")]
    command = ["train", "--model=untidy", f"--data={data}", f"--out={tmp_path / 'run'}"]
    assert cli.main([*command, "--epochs=1", *options]) == 0
    config = load(tmp_path / "run").config
    assert (config.width, config.mode, config.rate, config.steps) == (3, "1.50", 0.5, (4,))


def test_fine_tuning_renews_only_the_layer_that_follows_the_classes(tmp_path):
    first = train("untidy", bars(), out=tmp_path / "first", **LEARN | {"epochs": 1})
    still = LEARN | {"epochs": 1, "learning_rate": 1e-12}
    second = train(data=bars(classes="abc"), out=tmp_path / "second", init=first, **still)
    old, new = load(first).state_dict(), load(second).state_dict()
    changed = {name for name in old if not torch.allclose(old[name], new[name], atol=1e-6)}
    assert {name.split(".")[1] for name in changed} == {"6"}


def test_an_edited_built_in_network_can_be_registered_and_saved(tmp_path):
    @register_model("edited")
    def edited(input_shape, num_classes):
        model = create_model("capsnet", input_shape, num_classes, stem_channels=4, channels=2)
        model.classes.iterations = 1
        return model

    save(create_model("edited"), tmp_path)
    assert read_run(tmp_path).model == "edited"
    assert load(tmp_path).classes.iterations == 1 and load(tmp_path).decoder is not None


def test_randomness_outside_the_weights_is_refused_before_training(tmp_path):
    @register_model("projected")
    class Projected(Capsules):
        def __init__(self, input_shape, num_classes):
            super().__init__(input_shape, num_classes)
            self.register_buffer("gain", torch.rand(input_shape), persistent=False)

        def forward(self, images):
            return super().forward(images * self.gain)

    with pytest.raises(TorchcapsError, match="a value outside state_dict"):
        train("projected", bars(), out=tmp_path, **LEARN)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda shape, classes: None, "must return a torch.nn.Module"),
        (lambda shape, classes: nn.Flatten(), "no parameters"),
        (lambda shape, classes: nn.Linear(5, classes), r"fails on a batch \[2, 1, 28, 28\]"),
        (lambda shape, classes: nn.Conv2d(1, classes, 28), r"not \[2, 10, 1, 1\]"),
        (lambda shape, classes: Capsules(shape, 3), "a score for each of 10 classes"),
    ],
)
def test_a_module_that_cannot_classify_is_named(build, message):
    register_model("wrong")(build)
    with pytest.raises(TorchcapsError, match=message):
        create_model("wrong")


def test_wrong_registrations_and_options_are_named():
    with pytest.raises(TorchcapsError, match="'cnn' is built in"):
        register_model("cnn")(untidy)
    with pytest.raises(TorchcapsError, match='as in @register_model\\("mine"\\)'):
        register_model(untidy)
    with pytest.raises(TypeError, match="'width' needs a default"):
        register_model("wrong")(lambda shape, classes, *, width: None)
    for options, message in [
        ({"width": "wide"}, "width: expected a whole number"),
        ({"mode": 3}, "mode: expected text"),
        ({"kind": "relu"}, "has no option 'kind'"),
        ({"width": 10**7}, "with width=10000000"),
    ]:
        with pytest.raises(TorchcapsError, match=message):
            create_model("untidy", **options)


def test_the_example_goes_through_every_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLE, "mine.py")
    save_bars("bars.npz")
    learn = "train --model mine --data bars.npz --out run --epochs 8 --batch-size 8 --lr 0.02"
    assert cli.main([*learn.split(), "--import", "mine.py"]) == 0
    for command in ("report run --samples 4", "export run --out m.onnx", "evaluate run --json"):
        assert cli.main([*command.split(), "--import", "mine.py"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["accuracy"] == 1


def test_opening_a_run_never_imports_what_it_names(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save(create_model("capsules"), "run")
    del registry._MODELS["capsules"]
    Path("capsules.py").write_text("open('imported', 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    assert cli.main(["evaluate", "run", "--data", "mnist-sample"]) == 1
    assert "--import" in capsys.readouterr().err and not Path("imported").exists()


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("absent.py", "neither a .py file nor a module's name"),
        ("absent", "No module named 'absent'"),
        ("broken.py", "ZeroDivisionError: division by zero"),
        ("broken", "broken.py, line 2"),
    ],
)
def test_a_failed_import_is_named(target, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("broken.py").write_text("\n1 / 0")
    assert cli.main(["info", "--import", target]) == 1
    assert message in capsys.readouterr().err


def test_an_installed_package_is_found_by_its_entry_point(tmp_path, monkeypatch):
    shutil.copy(EXAMPLE, tmp_path / "lab_networks.py")
    (tmp_path / "lab-1.dist-info").mkdir()
    (tmp_path / "lab-1.dist-info/METADATA").write_text("Name: lab\nVersion: 1")
    points = "[torchcaps]\nbroken = no_such_module\nlab = lab_networks"
    (tmp_path / "lab-1.dist-info/entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    plugins._entry_points.cache_clear()
    with pytest.warns(torchcaps.TorchcapsWarning, match="broken .* is left out"):
        assert create_model("mine").network[-1].routing.name == "mine"
    assert "mine" in list_models()
