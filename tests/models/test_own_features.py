"""A user's network with `forward_features` and `forward_head` gets what the built-in ones get."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.runs import LOOPBACK, RECIPE, assert_same_weights, bars, free_port, save_bars
from support.split_network import Split
from torch import nn

from torchcaps import TorchcapsError, cli, create_model, load, register_model
from torchcaps.checkpoint import read_run
from torchcaps.comparison.held_out import held_out_scores
from torchcaps.data import load_data
from torchcaps.inference.scoring import score
from torchcaps.training import fitting, predict, train
from torchcaps.training.features import features_of
from torchcaps.training.frozen import has_frozen_features

LEARN = {"epochs": 3, "batch_size": 16, "learning_rate": 0.02, "recipe": RECIPE, "progress": False}
LEARN |= {"precision": "float32", "device": "cpu", "settings": {"augmentation.shift": 0}}
STILL = {"augmentation": dict.fromkeys(["shift", "shift_share", "rotation", "scale"], 0)}

pytestmark = pytest.mark.filterwarnings("ignore::torchcaps.TorchcapsWarning")


@pytest.fixture(autouse=True)
def _registered(_own_registries, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHCAPS_CACHE", str(tmp_path / "cache"))
    register_model("split")(Split)


def caches(tmp_path):
    return list((tmp_path / "cache").rglob("*.sqlite"))


def test_cached_features_give_the_same_training_and_serve_another_seed(tmp_path, monkeypatch):
    seen, real = [], Split.forward_features
    monkeypatch.setattr(Split, "forward_features", lambda *a: seen.append(len(a[1])) or real(*a))
    cached = train("split", bars(), out=tmp_path / "cached", **LEARN)
    first = sum(seen)
    train("split", bars(), out=tmp_path / "other", seed=1, **LEARN)
    assert first - (sum(seen) - first) == 48 and len(caches(tmp_path)) == 1
    monkeypatch.setattr(fitting, "has_frozen_features", lambda _: False)
    plain = train("split", bars(), out=tmp_path / "plain", **LEARN)
    # Whitening is unique only up to a rotation, so familiarity is compared by its values.
    weights = (dict(load(run).named_parameters()) for run in (cached, plain))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)
    assert cached.familiarity_threshold == pytest.approx(plain.familiarity_threshold, rel=1e-3)
    cases = load_data(bars(9, seed=1)).train
    scores, _ = held_out_scores(cached, cases, "cpu", "auto", progress=False)
    torch.testing.assert_close(scores, score(load(plain), cases))
    assert len(caches(tmp_path)) == 1


def new_code(model):
    model.network.forward_features = lambda images: (
        2 * Split.forward_features(model.network, images)
    )


@pytest.mark.parametrize(
    ("change", "files"),
    [
        (lambda model: model.network.head.weight.data.add_(1), 1),
        (lambda model: model.network.familiarity.whitening.add_(1), 1),
        (lambda model: model.network.spare.add_(1), 2),
        (lambda model: model.network.ceiling.add_(1), 2),
        (lambda model: create_model("split", (1, 12, 12), 3, floor=-60.0), 2),
        (lambda model: register_model("twin")(Split) and create_model("twin", (1, 12, 12), 3), 2),
        (new_code, 2),
    ],
    ids=["head", "familiarity", "weight", "buffer", "option", "name", "code"],
)
def test_the_cache_is_keyed_on_all_that_the_features_may_depend_on(change, files, tmp_path):
    """Only the new code changes the features of ordinary images, so each is seen for itself."""
    model, split = create_model("split", (1, 12, 12), 3), load_data(bars(6)).train
    features_of(split, model, "float32", progress=False)
    model = changed if isinstance(changed := change(model), nn.Module) else model
    found = features_of(split, model, "float32", progress=False).images(slice(None))
    torch.testing.assert_close(found, model.forward_features(split.images(slice(None))))
    assert len(caches(tmp_path)) == files


class Unfrozen(Split):
    def forward_features(self, images):
        with torch.no_grad():
            return super().forward_features(images) * self.head.bias[0]


class Normalised(Split):
    def __init__(self, input_shape, num_classes):
        super().__init__(input_shape, num_classes)
        self.encoder.append(nn.BatchNorm2d(4, affine=False))


class SeldomRandom(Split):
    def __init__(self, input_shape, num_classes):
        super().__init__(input_shape, num_classes)
        self.encoder.append(nn.Dropout2d(1e-9))


class Otherwise(Split):
    def __init__(self, input_shape, num_classes):
        super().__init__(input_shape, num_classes)
        del self.familiarity

    def forward(self, images):
        return super().forward(1 - images if self.training else images)


class Mirrored(Otherwise):
    def forward(self, images):
        return Split.forward(self, images if self.training else images.flip(-1))


class SeldomBlank(Otherwise):
    def forward(self, images):
        return Split.forward(self, images * (torch.rand(()) > 1e-9 or not self.training))


class SeldomFlipped(Otherwise):
    def forward(self, images):
        return Split.forward(self, images.flip(-1) if random.random() < 1e-9 else images)


class Masked(Otherwise):
    def forward(self, images):
        return self.forward_head(self.forward_features(images, images > 0))

    def forward_features(self, images, mask):
        return super().forward_features(images * mask)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (Masked, "fails on its own"),
        (Unfrozen, "weights that are not frozen"),
        (Normalised, "batch norm in training mode"),
        (SeldomRandom, "draws random numbers"),
        (Otherwise, "forward is not forward_head after forward_features"),
        (Mirrored, "forward is not forward_head after forward_features"),
        (SeldomBlank, "forward is not forward_head after forward_features"),
        (SeldomFlipped, "from NumPy or Python"),
    ],
)
def test_features_that_would_train_otherwise_are_not_cached(build, cause, caplog):
    register_model("other")(build)
    model = create_model("other", (1, 12, 12), 3).eval()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    random_state = torch.get_rng_state()
    with caplog.at_level("INFO", "torchcaps"):
        assert not has_frozen_features(model)
    assert cause in caplog.text
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state) and not model.training


class Flat(nn.Module):
    def __init__(self, input_shape, num_classes):
        super().__init__()
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(144, 8), nn.BatchNorm1d(8))
        self.encoder.requires_grad_(False)
        self.head = nn.Linear(8, num_classes)

    def forward_features(self, images):
        return self.encoder(images)

    def forward_head(self, features):
        return self.head(features)

    def forward(self, images):
        return self.forward_head(self.forward_features(images))


def test_flat_features_behind_a_frozen_batch_norm_are_cached(tmp_path):
    register_model("flat")(Flat)
    train("flat", bars(), out=tmp_path / "run", **LEARN | {"recipe": "default", "settings": STILL})
    assert len(caches(tmp_path)) == 1


def test_an_edit_that_noise_does_not_show_renews_the_features():
    model = create_model("split", (1, 12, 12), 3)
    split = load_data(bars(6)).train
    features_of(split, model, "float32", progress=False)
    real = model.network.forward_features
    model.network.forward_features = lambda x: real(x) * (1 + (x.mean() - 0.5).abs().gt(0.2))
    found = features_of(split, model, "float32", progress=False).images(slice(None))
    torch.testing.assert_close(found, 2 * real(split.images(slice(None))))


def test_familiarity_never_bypasses_the_modules_forward(monkeypatch):
    real, images = Split.forward, torch.rand(2, 1, 12, 12)
    model = create_model("split", (1, 12, 12), 3, dropout=0)
    monkeypatch.setattr(Split, "forward", lambda self, x: real(self, 1 - x))
    torch.testing.assert_close(model(images).logits, model.network(images))
    with pytest.raises(TorchcapsError, match="a forward that is one after the other"):
        create_model("split", (1, 12, 12), 3)


def test_a_module_without_the_halves_has_no_features_to_cache():
    register_model("whole")(lambda shape, classes: nn.Sequential(nn.Flatten(), nn.LazyLinear(10)))
    assert not has_frozen_features(create_model("whole"))


def test_a_layer_learns_at_its_share_of_the_rate(tmp_path, monkeypatch):
    keywords = LEARN | {"epochs": 1, "batch_size": 48, "options": {"frozen": False}}
    keywords["settings"] = {"weight_decay": 0, "optimizer": "adamw"}
    run = train("split", bars(), out=tmp_path / "run", **keywords)
    before, after = Split((1, 12, 12), 3).encoder[0].weight, load(run).network.encoder[0].weight
    step = (after - before).abs().max().item()
    assert step == pytest.approx(0.1 * run.metrics[0]["learning_rate"], rel=0.01)
    assert not caches(tmp_path)
    monkeypatch.setattr(Split, "layer_rates", lambda _: {"encodr": 0.1})
    with pytest.raises(TorchcapsError, match=r"no parameters under 'network\.encodr'"):
        train("split", bars(), out=tmp_path / "wrong", **keywords)


def test_familiarity_is_fitted_on_its_features(tmp_path):
    run = train("split", bars(), out=tmp_path / "run", **LEARN)
    noise = (255 * torch.rand(9, 12, 12)).byte().numpy()
    found = [each["familiar"] for each in predict(run, [*bars(30, seed=1)[0], *noise])]
    assert sum(found[:30]) > 15 and not any(found[30:])


def test_fine_tuning_renews_the_layers_that_it_names(tmp_path):
    first = train("split", bars(), out=tmp_path / "first", **LEARN)
    still = LEARN | {"epochs": 1, "learning_rate": 1e-12, "seed": 1}
    second = train(data=bars(classes="abc"), out=tmp_path / "second", init=first, **still)
    old, new = (dict(load(run).network.named_parameters()) for run in (first, second))
    changed = {name for name in old if not torch.allclose(old[name], new[name], atol=1e-6)}
    assert {name.split(".")[0] for name in changed} == {"hidden", "head"}


def test_two_processes_on_cached_features_follow_one(tmp_path):
    data, network = save_bars(tmp_path / "bars.npz"), tmp_path / "network.py"
    source = (Path(__file__).parents[1] / "support/split_network.py").read_text()
    network.write_text(f"{source}\nimport torchcaps\ntorchcaps.register_model('split')(Split)\n")
    command = ["train", "--model=split", f"--data={data}", f"--recipe={RECIPE}", "--epochs=2"]
    command += ["--batch-size=16", "--precision=float32", "--device=cpu", "--option=dropout=0"]
    command += ["--set=augmentation.shift=0"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", "torchcaps"]
    arguments = [*launcher, *command, f"--import={network}", f"--out={tmp_path / 'two'}"]
    done = subprocess.run(
        arguments, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert len(caches(tmp_path)) == 1 and read_run(tmp_path / "two").metrics[0]["world_size"] == 2
    assert cli.main([*command, f"--out={tmp_path / 'one'}"]) == 0
    assert_same_weights(tmp_path / "two", tmp_path / "one", tolerance=1e-5)
