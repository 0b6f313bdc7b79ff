import json
import logging

import numpy as np
import pytest
import torch
from support.runs import MODELS, assert_same_weights, bars, train_tiny, without_timing

from torchcaps import TorchcapsError, create_model, load
from torchcaps.checkpoint.layout import read_tensors
from torchcaps.data import load_data
from torchcaps.training import evaluate, predict, train
from torchcaps.training.validation import effective_count, epochs_without_progress, kept_epoch

LEARN = {"epochs": 8, "batch_size": 8, "learning_rate": 0.02}


@pytest.mark.parametrize("model", MODELS)
def test_each_network_learns_and_its_run_describes_itself(model, tmp_path):
    run = train_tiny(tmp_path, model, quiet=False, **LEARN)
    assert evaluate(tmp_path, {"test": bars(30, seed=1)})["accuracy"] == 1
    assert (run.model, run.class_names) == (model, ("bottom", "middle", "top"))
    assert run.training["finished"] and run.training["recipe"]["learning_rate"] == 0.02
    assert (run.training["data"]["train"], run.training["data"]["validation"]) == (43, 5)
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [(line["epoch"], line["world_size"]) for line in lines] == [(n, 1) for n in range(1, 9)]
    assert lines[-1]["train_loss"] < lines[0]["train_loss"]
    assert all(0 < line["step_seconds"] < line["seconds"] for line in lines)
    visible = {path.name for path in tmp_path.iterdir()} - {".lock"}
    assert visible == {"run.json", "model.safetensors", "metrics.jsonl", "digests.safetensors"}


def test_the_seed_alone_decides_and_the_callers_random_state_stays(tmp_path):
    for name, seed, callers in [("a", 0, 1), ("b", 0, 2), ("c", 1, 1)]:
        before = torch.manual_seed(callers).get_state()
        train_tiny(tmp_path / name, seed=seed)
        assert torch.equal(torch.get_rng_state(), before)
    a, b, c = ((tmp_path / name / "model.safetensors").read_bytes() for name in "abc")
    assert a == b != c


def test_the_test_labels_have_no_say(tmp_path):
    images, labels = bars(30, seed=1)
    runs = [
        train_tiny(tmp_path / name, data={"train": bars(), "test": (images, test)}, epochs=4)
        for name, test in [("true", labels), ("scrambled", np.roll(labels, 1))]
    ]
    assert without_timing(runs[0].metrics) == without_timing(runs[1].metrics)
    assert_same_weights(runs[0].path, runs[1].path)


def test_the_weights_are_those_of_the_best_epoch_on_validation(tmp_path):
    # With wrong validation labels, learning makes the later epochs the worse ones.
    images, labels = bars(30, seed=1)
    wrong = (images, np.roll(labels, 1))
    data, slowly = {"train": bars(), "validation": wrong}, LEARN | {"batch_size": 48, "epochs": 20}
    run = train_tiny(tmp_path / "best", data=data, **slowly)
    kept = run.metrics[run.training["kept_epoch"] - 1]
    assert kept["validation_accuracy"] > run.metrics[-1]["validation_accuracy"]
    assert evaluate(run.path, {"validation": wrong})["accuracy"] == kept["validation_accuracy"]
    assert read_tensors(run.path / "model.safetensors")[1]["epoch"] == kept["epoch"]
    last = train_tiny(tmp_path / "last", data=data, settings={"keep": "last"}, **slowly)
    assert last.training["kept_epoch"] == 20


def test_the_choice_of_epoch():
    def lines(*rows):
        keys = ("validation_accuracy", "validation_balanced_accuracy", "collapsed")
        return [{"epoch": n, **dict(zip(keys, r, strict=True))} for n, r in enumerate(rows, 1)]

    assert kept_epoch(lines((0.9, 0.8, False), (0.95, 0.5, False)), "best") == 1
    assert kept_epoch(lines((0.9, 0.8, False), (0.9, 0.8, False)), "best") == 2
    assert kept_epoch(lines((0.4, 0.4, False), (0.5, 0.5, True)), "best") == 1
    assert kept_epoch(lines((0.4, 0.4, False), (0.5, 0.5, True)), "last") == 1
    # On 2,000 images, one standard error at 99% is 0.22%.
    for later, kept in [(0.988, 2), (0.987, 1)]:
        close = lines((0.99, 0.99, False), (later, later, False))
        assert kept_epoch([line | {"validation_count": 2000} for line in close], "best") == kept


def history(right, losses, count, rates=()):
    return [
        {
            "epoch": index + 1,
            "collapsed": False,
            "learning_rate": rates[index] if rates else 1,
            "validation_balanced_accuracy": right[index] / count,
            "validation_loss": losses[index],
            "validation_count": count,
        }
        for index in range(len(right))
    ]


@pytest.mark.parametrize(
    ("count", "later", "loss", "kept"),
    [(21, 20, 0.084, 2), (21, 20, 0.2, 2), (9, 7, 0.084, 2), (9, 7, 0.2, 1), (21, 14, 0.084, 1)],
)
def test_a_few_lucky_images_do_not_pick_an_early_epoch(count, later, loss, kept):
    assert kept_epoch(history([count, later], [0.12, loss], count), "best") == kept


def test_one_image_of_a_rare_class_does_not_either():
    split = load_data((np.zeros((21, 4, 4), np.uint8), [0] * 18 + [1] * 3)).train
    lines = history([21, 21 * 5 / 6], [0.12, 0.084], 21)
    assert kept_epoch(lines, "best", effective_count(split)) == 2


def test_patience_counts_after_the_warm_up_and_while_the_loss_does_not_fall():
    flat = history([5] * 6, [1] * 6, 9, rates=[1, 2, 3, 4, 3, 2])
    assert [epochs_without_progress(flat[:end]) for end in range(1, 7)] == [0, 0, 0, 0, 1, 2]
    assert epochs_without_progress(history([9] * 4, [4, 3, 2, 3], 9)) == 1


def test_the_loss_of_an_epoch_counts_every_image_once(tmp_path):
    still = {"validation": 0, "augmentation.shift": 0, "average": 0}
    keywords = {"data": bars(101), "epochs": 1, "learning_rate": 1e-12, "settings": still}
    lines = [
        train_tiny(tmp_path / str(size), "capsnet", batch_size=size, **keywords).metrics[0]
        for size in (101, 100, 1)
    ]
    assert [(line["train_count"], line["step"]) for line in lines] == [
        (101, 1),
        (101, 2),
        (101, 101),
    ]
    assert [line["train_loss"] for line in lines] == pytest.approx(
        [lines[0]["train_loss"]] * 3, 1e-5
    )


@pytest.mark.parametrize(
    "setting",
    [
        {"optimizer": "rmsprop"},
        {"weight_decay": 0.1},
        {"clip_norm": 1e-9},
        {"average": 0.5},
        {"loss.m_plus": 0.3},
        {"loss.reconstruction_weight": 1},
        {"augmentation.flip": True},
        {"options.iterations": 1},
    ],
    ids=str,
)
def test_a_setting_reaches_the_weights(setting, tmp_path):
    for name, settings in [("plain", {}), ("changed", setting)]:
        train_tiny(tmp_path / name, "capsnet", epochs=1, settings={"average": 0} | settings)
    with pytest.raises(AssertionError, match="not equal"):
        assert_same_weights(tmp_path / "plain", tmp_path / "changed")


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_follows_float32(precision, tmp_path):
    exact, mixed = (
        train_tiny(tmp_path / p, "capsnet", precision=p) for p in ("float32", precision)
    )
    assert mixed.training["machine"]["precision"] == precision
    assert 0 < abs(mixed.metrics[-1]["train_loss"] / exact.metrics[-1]["train_loss"] - 1) < 0.05


def test_a_rare_class_is_learned(tmp_path):
    images, labels = bars(160, ("common", "rare"))
    chosen = (labels == "common") | (np.arange(160) < 8)
    run = train_tiny(tmp_path, data=(images[chosen], labels[chosen]), **LEARN | {"epochs": 4})
    assert run.metrics[0]["train_count"] > run.training["data"]["train"]
    result = evaluate(tmp_path, {"test": bars(20, ("common", "rare"), seed=1)})
    assert result["balanced_accuracy"] == 1


@pytest.mark.parametrize("model", ["capsnet", "cnn"])
def test_several_labels_for_an_image(model, tmp_path):
    present = np.array([[a, b] for a in (0, 1) for b in (0, 1)] * 12, bool)
    images = np.zeros((48, 12, 12), np.uint8)
    images[present[:, 0], 2:4, 2:-2] = images[present[:, 1], 6:, 5:7] = 255
    run = train_tiny(tmp_path, model, (images, present), multi_label=True, groups=False, **LEARN)
    assert run.multi_label and "validation_mean_average_precision" in run.metrics[0]
    result = evaluate(tmp_path, (images, present), split="all")
    assert (result["accuracy"], result["macro_f1"], result["mean_average_precision"]) == (1, 1, 1)
    labels = [each["labels"] for each in predict(tmp_path, list(images[:4]))]
    assert labels == [[], ["1"], ["0"], ["0", "1"]]


def test_a_dataset_trains_as_its_arrays_do(tmp_path):
    images, labels = bars(classes=(0, 1, 2))
    dataset = torch.utils.data.TensorDataset(torch.tensor(images)[:, None], torch.tensor(labels))
    train_tiny(tmp_path / "arrays", data=(images, labels))
    train_tiny(tmp_path / "dataset", data=dataset)
    assert_same_weights(tmp_path / "arrays", tmp_path / "dataset")


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton may be able to run here")
def test_a_missing_back_end_is_named_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(TorchcapsError, match=r"the triton back end is not available: \w"):
        train_tiny(tmp_path / "run", backend="triton")
    assert not (tmp_path / "run").exists()


def test_adaptations_are_told(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "torchcaps"):
        train_tiny(tmp_path, data=bars(6, side=64), epochs=1)
    assert "the first convolution has stride 2" in caplog.text


@pytest.mark.parametrize("model", MODELS)
def test_fine_tuning_keeps_the_features_and_renews_the_classes(model, tmp_path):
    train_tiny(tmp_path / "first", model, seed=5)
    first = dict(load(tmp_path / "first").named_parameters())
    still = {"init": tmp_path / "first", "epochs": 1, "learning_rate": 1e-12}

    def renewed(name, data):
        run = train_tiny(tmp_path / name, model, data, **still)
        assert run.preprocessing.shape == (1, 12, 12)
        return {
            name.split(".")[0]
            for name, new in load(run.path).named_parameters()
            if new.shape != first[name].shape or not torch.allclose(new, first[name], atol=1e-6)
        }

    assert renewed("same", bars()) == set()
    assert renewed("renamed", bars(classes="abc")) == {"classes"}
    images, labels = bars(classes="abcd", side=20)
    assert renewed("other", (np.stack([images] * 3, -1), labels)) - {"decoder"} == {"classes"}
    assert load(tmp_path / "other").class_names == list("abcd")


def test_fine_tuning_refuses_what_does_not_fit(tmp_path):
    first, out = train_tiny(tmp_path / "first").path, tmp_path / "out"
    with pytest.raises(TorchcapsError, match="holds a cnn, not a capsnet"):
        train_tiny(out, "capsnet", init=first)
    with pytest.raises(TorchcapsError, match="change its layer 'hidden'"):
        train_tiny(out, init=first, options={"hidden": 5})
    with pytest.raises(TorchcapsError, match="takes images of 12×12"):
        train_tiny(out, init=first, data_options={"image_size": 20})
    with pytest.raises(TorchcapsError, match="is the run to start from"):
        train_tiny(first, init=first, overwrite=True)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"model": "resnet"}, "unknown model 'resnet'"),
        ({"model": create_model("cnn", stem_channels=1)}, "expected a name"),
        ({"epochs": 0}, "epochs: expected"),
        ({"seed": -1}, "seed: expected"),
        ({"precision": "float8"}, "precision: expected"),
        ({"backend": "gpu"}, "unknown back end"),
        ({"device": "cuda:99"}, "not available"),
        ({"options": {"iterations": 0}}, "iterations: expected"),
        ({"data": bars(classes=["alone"])}, "class"),
        ({"data": {"test": bars()}}, "no training images"),
    ],
)
def test_a_mistake_is_named_and_costs_no_run(keywords, message, tmp_path):
    (tmp_path / "run.json").write_text(record := '{"format_version": 1, "torchcaps_version": "0"}')
    with pytest.raises(TorchcapsError, match=message):
        train(**{"data": bars(), "precision": "float32", **keywords}, out=tmp_path, overwrite=True)
    assert (tmp_path / "run.json").read_text() == record
