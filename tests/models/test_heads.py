"""`capsule-head` and `pooled-head`, on tiny backbones in folders and on their own encoder."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.runs import assert_same_weights, bars, before_step, interrupt
from torch.testing import assert_close

from torchcaps import TorchcapsError, create_model, load, save
from torchcaps.checkpoint import layout
from torchcaps.inference.familiarity import familiarity, familiarity_threshold
from torchcaps.models.backbone import Backbone
from torchcaps.nn import list_routings
from torchcaps.training import evaluate, train

transformers = pytest.importorskip("transformers")

TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
CONFIGS = {
    "dinov2": TRANSFORMER | {"patch_size": 8, "image_size": 64},
    "vit": TRANSFORMER | {"patch_size": 8, "image_size": 64, "intermediate_size": 16},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]},
}
SMALL = {"backbone_size": (32, 40)}
QUICK = {"options": SMALL, "epochs": 3, "progress": False, "device": "cpu", "precision": "float32"}


@pytest.fixture(scope="module")
def backbones(tmp_path_factory):
    root = tmp_path_factory.mktemp("backbones")
    for kind, settings in CONFIGS.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, initializer_range=0.2, **settings)
        transformers.AutoModel.from_config(config).save_pretrained(root / kind)
        pixels = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.4, 0.3]}
        (root / kind / "preprocessor_config.json").write_text(json.dumps(pixels))
    return root


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHCAPS_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_features_are_the_backbones_own_on_normalised_pixels(kind, backbones):
    model = create_model("capsule-head", (3, 32, 40), backbone=str(backbones / kind), **SMALL)
    images = torch.rand(2, 3, 32, 40)
    mean, std = torch.tensor([[0.1, 0.2, 0.3], [0.5, 0.4, 0.3]])[..., None, None]
    network = transformers.AutoModel.from_pretrained(backbones / kind)
    keywords = {"interpolate_pos_encoding": True} if kind == "vit" else {}
    expected = network((images - mean) / std, **keywords).last_hidden_state
    if kind != "resnet":
        expected = expected[:, 1:].mT.unflatten(2, (4, 5))
    assert_close(model.train().encoder(images), expected)


def test_a_frozen_backbone_sees_each_image_once_and_later_runs_none(
    backbones, tmp_path, monkeypatch
):
    seen, real = [], Backbone.forward
    monkeypatch.setattr(Backbone, "forward", lambda b, x: seen.append(len(x)) or real(b, x))
    probes = 10  # For the loss, the features' width, whether they are frozen, and their shape.
    for seed, images in enumerate([48, 0]):
        run = train(
            data=bars(), backbone=backbones / "vit", out=tmp_path / str(seed), seed=seed, **QUICK
        )
        assert run.model == "capsule-head" and sum(seen) == images + probes
        seen.clear()


@pytest.mark.parametrize("name", ["capsule-head", "pooled-head"])
def test_the_run_is_whole_without_its_backbone(name, backbones, tmp_path):
    folder = shutil.copytree(backbones / "dinov2", tmp_path / "backbone")
    keywords = QUICK | {"backbone": folder, "epochs": 12, "learning_rate": 0.01}
    whole = train(name, bars(), out=tmp_path / "whole", **keywords)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_step(patch.setattr, 5, interrupt)
        train(name, bars(), out=tmp_path / "run", **keywords)
    shutil.rmtree(folder)
    run = train(name, bars(), out=tmp_path / "run", resume=True, **keywords)
    assert_same_weights(run, whole)
    assert evaluate(run, {"test": bars(30, seed=1)})["accuracy"] == 1
    model = load(run)
    inputs = torch.stack([*map(model.preprocess, bars(30, seed=1)[0]), *torch.rand(9, 1, 12, 12)])
    passes = familiarity(model(inputs)) >= run.familiarity_threshold
    assert passes[:30].sum() > 15 and not passes[30:].any()


def test_a_run_killed_before_any_checkpoint_gets_the_pretrained_weights_again(backbones, tmp_path):
    keywords = QUICK | {"data": bars(), "backbone": backbones / "resnet"}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        before_step(patch.setattr, 0, lambda _: 1 / 0)
        train(out=tmp_path / "run", **keywords)
    run = train(out=tmp_path / "run", resume=True, **keywords)
    assert_same_weights(run, train(out=tmp_path / "whole", **keywords))


@pytest.mark.parametrize("kind", ["dinov2", "resnet"])
def test_only_the_last_blocks_are_unfrozen_and_they_learn_slowly(kind, backbones, tmp_path):
    first = create_model("capsule-head", (1, 12, 12), 3, backbone=str(backbones / kind), **SMALL)
    keywords = QUICK | {"epochs": 1, "batch_size": 48, "settings": {"weight_decay": 0}}
    run = train(
        data=bars(), backbone=backbones / kind, unfreeze=1, out=tmp_path / "run", **keywords
    )
    before, after = first.encoder.state_dict(), load(run).encoder.state_dict()
    steps = {name: (after[name] - before[name]).abs().max().item() for name in before}
    last = {"dinov2": ("layer.2.", "layers.2."), "resnet": ("stages.1.layers.1.",)}[kind]
    moved = [name for name, step in steps.items() if step]
    assert moved and all(any(part in name for part in last) for name in moved)
    assert max(steps.values()) == pytest.approx(0.02 * run.metrics[0]["learning_rate"], rel=0.05)


def test_augmentation_that_is_asked_for_runs(backbones, tmp_path):
    keywords = QUICK | {"data": bars(), "backbone": backbones / "vit"}
    plain = train(out=tmp_path / "plain", **keywords)
    moved = train(out=tmp_path / "moved", settings={"augmentation.shift": 2}, **keywords)
    assert plain.metrics[0]["train_loss"] != moved.metrics[0]["train_loss"]


def test_what_is_no_safe_image_encoder_is_refused(backbones, tmp_path):
    def refused(message, name="capsule-head", shape=(3, 32, 32), **options):
        with pytest.raises(TorchcapsError, match=message):
            create_model(name, shape, **{"backbone": str(tmp_path)} | options)

    refused("cannot load the backbone")
    refused("is not a folder", backbone=str(tmp_path / "absent"))
    shutil.copy(backbones / "vit/preprocessor_config.json", tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    refused("is a bert model, not a plain image encoder")
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoModel": "a.B"}}')
    refused("needs code that is not part of transformers")
    shutil.copy(backbones / "vit/config.json", tmp_path)
    torch.save({}, tmp_path / "pytorch_model.bin")
    refused("with weights in safetensors")
    shutil.copy(backbones / "resnet/model.safetensors", tmp_path)
    refused("lacks the weights")
    vit = str(backbones / "vit")
    refused("has 3 blocks, not 4", backbone=vit, unfreeze=4)
    refused("grey or RGB images, not inputs of 1×50", shape=(1, 50), backbone=vit)
    refused("unfreeze cannot apply without a backbone", backbone=None, unfreeze=1)


@pytest.mark.parametrize("routing", list_routings())
def test_each_routing_trains_in_the_head(routing, tmp_path):
    options = {"routing": routing, "stem_channels": 4, "channels": 4, "primary_size": 8}
    epochs = 40 if routing == "em" else 15  # It needs more steps, whatever the seed.
    run = train(
        "capsule-head", bars(), out=tmp_path, **QUICK | {"options": options, "epochs": epochs}
    )
    assert evaluate(run, {"test": bars(30, seed=1)})["accuracy"] > 0.9


def test_no_class_takes_every_coupling_of_self_attention(tmp_path):
    # Pictures that differ only in tint give much the same votes at every position.
    random, labels = np.random.default_rng(0), np.arange(128) % 8
    tints = 100 + 60 * random.random((8, 1, 1, 3))
    images = (tints[labels] + random.normal(0, 10, (128, 8, 8, 3))).astype(np.uint8)
    flags = {"options": {"routing": "self-attention"}, "epochs": 12}
    settings = {"validation": 0, "min_steps": 0}
    run = train("capsule-head", (images, labels), out=tmp_path, settings=settings, **QUICK | flags)
    assert run.metrics[-1]["train_accuracy"] > 0.9


def test_scores_that_sum_to_one_cannot_give_several_labels(tmp_path):
    data = bars()[0], np.eye(3, dtype=bool)[np.arange(48) % 3] | (np.arange(48) < 9)[:, None]
    with pytest.raises(TorchcapsError, match="cannot give an image several labels"):
        train("capsule-head", data, out=tmp_path, options={"routing": "self-routing"})


@pytest.mark.parametrize(("count", "passing"), [(1, 1), (10, 10), (20, 19), (328, 312)])
def test_at_least_95_in_100_validation_images_pass(count, passing):
    values = torch.randperm(count) - 500.0
    assert (values >= familiarity_threshold(values)).sum() == passing


def test_a_run_opens_after_transformers_has_renamed_its_layers(backbones, tmp_path):
    model = create_model("capsule-head", (3, 32, 40), backbone=str(backbones / "vit"), **SMALL)
    save(model, tmp_path / "run")
    path, prefix = tmp_path / "run" / layout.WEIGHTS, "encoder.network."
    # The hub's files have the names of the library's earliest releases.
    earlier = load_file(backbones / "vit" / "model.safetensors")
    weights = {key: t for key, t in model.state_dict().items() if not key.startswith(prefix)}
    weights |= {prefix + key: t for key, t in earlier.items() if "pooler" not in key}
    layout.write_tensors(path, weights, {})
    images = torch.rand(2, 3, 32, 40)
    assert_close(load(tmp_path / "run")(images).scores, model.eval()(images).scores)

    del weights[prefix + "layernorm.weight"]
    layout.write_tensors(path, weights, {})
    with pytest.raises(TorchcapsError, match="is missing"):
        load(tmp_path / "run")
