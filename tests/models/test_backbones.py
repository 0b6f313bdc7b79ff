"""What is read of a backbone, and what it is given: on tiny models in folders and a mock hub."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from support.runs import bars
from torch.testing import assert_close

from torchcaps import TorchcapsError, create_model, load, save
from torchcaps.data import load_data
from torchcaps.training.features import features_of

transformers = pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")
errors = pytest.importorskip("huggingface_hub.errors")

FOUR = {"depths": [1] * 4, "num_heads": [1] * 4, "embed_dim": 4}
CONFIGS = {
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "mobilevit": {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
    "swin": FOUR,
    "hiera": FOUR,
    "pvt": {"depths": [1] * 4, "hidden_sizes": [4] * 4, "num_attention_heads": [1] * 4},
    "levit": {"depths": [1] * 3, "hidden_sizes": [16] * 3, "num_attention_heads": [1] * 3},
    "dinov3_vit": {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
}
PIXELS = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.4, 0.3]}
SMALL = {"backbone_size": (32, 32)}


def write(folder, kind="resnet", pixels=PIXELS, **saving):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.2, **CONFIGS[kind])
    transformers.AutoModel.from_config(config).save_pretrained(folder, **saving)
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    return str(folder)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def head(backbone, shape=(3, 32, 32), **options):
    return create_model("capsule-head", shape, 3, backbone=backbone, **options).eval()


@pytest.mark.parametrize(
    ("kind", "pixels"),
    [
        ("mobilevit", {}),
        ("mobilevit", {"do_flip_channel_order": False}),
        ("efficientnet", {}),
        ("efficientnet", {"rescale_offset": True, "rescale_factor": 2 / 255, "include_top": False}),
        ("resnet", {"do_rescale": False}),
        ("resnet", {"do_normalize": False}),
    ],
)
def test_the_network_gets_what_its_own_processor_gives(kind, pixels, tmp_path):
    folder = write(tmp_path / "backbone", kind, PIXELS | pixels)
    save(head(folder, **SMALL), tmp_path / "run")
    model, given = load(tmp_path / "run"), {}
    model.encoder.network.register_forward_pre_hook(
        lambda _, __, keywords: given.update(keywords), with_kwargs=True
    )
    picture = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    model(model.preprocess(picture)[None])
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    expected = processor(picture, do_resize=False, do_center_crop=False, return_tensors="pt")
    assert_close(given["pixel_values"], expected["pixel_values"].float(), rtol=1e-4, atol=1e-4)


def test_a_processor_that_needs_torchvision_is_not_needed(tmp_path):
    folder = write(
        tmp_path, "dinov3_vit", PIXELS | {"image_processor_type": "DINOv3ViTImageProcessorFast"}
    )
    description = head(folder, **SMALL).config.backbone_description
    assert {key: description[key] for key in PIXELS} == PIXELS


@pytest.mark.parametrize(("kind", "side"), [("swin", 7), ("pvt", 7), ("hiera", 7), ("levit", 4)])
def test_a_network_of_one_size_takes_pictures_of_any(kind, side, tmp_path):
    folder = write(tmp_path / "backbone", kind)
    model, images = head(folder, (3, 48, 64)), torch.rand(2, 3, 48, 64)
    network = transformers.AutoModel.from_pretrained(folder)
    pixels = torch.nn.functional.interpolate(images, (224, 224), mode="bilinear")
    tokens = network((pixels - model.encoder.mean) / model.encoder.std).last_hidden_state
    assert_close(model.encoder(images), tokens[:, -side * side :].mT.unflatten(2, (side, side)))
    with torch.no_grad():
        for weight in model.encoder.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    save(model, tmp_path / "run")
    assert_close(load(tmp_path / "run").encoder(images), model.encoder(images))
    with pytest.raises(TorchcapsError, match=r"learned on 224×224.*backbone_size of 48×64"):
        head(folder, backbone_size=(48, 64))


def test_shards_are_read_and_nothing_is_unpickled(tmp_path, monkeypatch):
    whole = head(write(tmp_path / "whole"), **SMALL)
    folder = write(tmp_path / "shards", max_shard_size=2000)
    assert_close(head(folder, **SMALL).encoder.state_dict(), whole.encoder.state_dict())
    torch.save(whole.encoder.network.state_dict(), tmp_path / "shards/adapter_model.bin")
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a file was unpickled"))
    index = tmp_path / "shards/model.safetensors.index.json"
    edit(index, weight_map={"all": "adapter_model.bin"})
    edit(tmp_path / "whole/config.json", transformers_weights="adapter_model.bin")
    for each in ("shards", "whole"):
        with pytest.raises(TorchcapsError, match=r"safetensors.*are in adapter_model\.bin"):
            head(str(tmp_path / each))


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The folder of the one commit of `some/model`, on a hub that is a function."""
    folder = tmp_path / "models--some--model/snapshots" / ("c0ffee" + "0" * 34)
    write(folder)

    class AbsentError(errors.RemoteEntryNotFoundError):
        def __init__(self):
            pass

    def download(name, file, revision):
        assert revision == folder.name or file == "config.json"
        if not (folder / file).exists():
            offline = (tmp_path / "offline").exists()
            raise errors.LocalEntryNotFoundError("offline") if offline else AbsentError()
        return str(folder / file)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    return folder


def test_the_revision_is_recorded(snapshot):
    assert head("some/model", **SMALL).config.backbone_description["revision"] == snapshot.name


def test_a_hub_model_without_safetensors_is_not_converted(snapshot):
    (snapshot / "model.safetensors").rename(snapshot / "pytorch_model.bin")
    with pytest.raises(TorchcapsError, match=r"It has no model\.safetensors"):
        head("some/model")


def test_an_uncached_processor_is_not_taken_for_an_absent_one(snapshot, tmp_path):
    (snapshot / "preprocessor_config.json").unlink()
    (tmp_path / "offline").touch()
    with pytest.raises(TorchcapsError, match=r"preprocessor_config\.json is not cached"):
        head("some/model")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHCAPS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/features"


def assert_features(model, split):
    found = features_of(split, model, "float32", progress=False).images(slice(None))
    assert_close(found, model.encoder(split.images(slice(None))), rtol=1e-4, atol=1e-4)


def test_the_cache_follows_the_config_and_not_the_folders_name(cache, tmp_path):
    folder, split = write(tmp_path / "backbone"), load_data(bars(6)).train
    for each in (folder, str(shutil.copytree(folder, tmp_path / "copy"))):
        assert_features(head(each, (1, 12, 12), **SMALL), split)
    assert len(list(cache.iterdir())) == 1
    edit(tmp_path / "backbone/config.json", hidden_act="gelu")
    assert_features(head(folder, (1, 12, 12), **SMALL), split)


def test_the_cache_drops_what_is_oldest_to_keep_its_bound(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHCAPS_CACHE_MB", "1")
    cache.mkdir(parents=True)
    for time, name in enumerate(["older.sqlite", "newer.sqlite"]):
        (cache / name).write_bytes(bytes(600_000))
        os.utime(cache / name, (time, time))
    model = head(write(tmp_path / "backbone"), (1, 12, 12), backbone_size=(64, 64))
    assert_features(model, load_data(bars(6)).train)
    assert [(cache / f"{age}.sqlite").exists() for age in ("older", "newer")] == [False, True]
    assert_features(model, load_data(bars(400)).train)  # 4 kB each.
    assert 2**19 < sum(path.stat().st_size for path in cache.iterdir()) <= 2**20
