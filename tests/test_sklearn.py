"""The estimator keeps scikit-learn's contract, on images, flat rows and signals."""

import math
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from support.runs import MODELS, RECIPE, TINY, bars
from torch import nn

from torchcaps import TorchcapsError, ops, register_model, save
from torchcaps.inference import predict
from torchcaps.models import registry
from torchcaps.sklearn import CapsNetClassifier

pytestmark = pytest.mark.filterwarnings("ignore::torchcaps.TorchcapsWarning")


@pytest.fixture(autouse=True)
def _linear_networks():
    @register_model("logits")
    def logits(input_shape, num_classes):
        return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), num_classes))

    @register_model("capsules")
    def capsules(input_shape, num_classes, *, size=4):
        class Capsules(nn.Linear):
            def forward(self, x):
                return ops.squash(super().forward(x.flatten(1)).unflatten(1, (num_classes, size)))

        return Capsules(math.prod(input_shape), num_classes * size)


def quick(model="capsules", **keywords):
    usual = {"epochs": 4, "batch_size": 16, "learning_rate": 0.05, "recipe": RECIPE}
    usual |= {"settings": {"augmentation.shift": 0}, "precision": "float32", "device": "cpu"}
    return CapsNetClassifier(model, **usual | keywords)


def test_scikit_learns_own_checks():
    """None is excepted. Their rows of a few features are no images, so they are read as signals."""
    estimator = quick(dims=1, epochs=2, batch_size=32, learning_rate=0.3)
    results = check_estimator(estimator, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 55


@pytest.mark.parametrize("model", MODELS)
def test_every_network_fits_transforms_and_pickles(model):
    X, y = bars()
    fitted = quick(model, options=TINY[model], epochs=1, learning_rate=1e-3).fit(X, y)
    out = fitted.model_(torch.from_numpy(X[:, None] / X.max()).float())
    assert fitted.predict(X).tolist() == fitted.classes_[out.scores.argmax(1)].tolist()
    shares = (out.scores / out.scores.sum(1, keepdim=True)).detach()
    np.testing.assert_allclose(fitted.predict_proba(X), shares, atol=1e-5)
    features = fitted.transform(X)
    assert features.shape == (48, len(fitted.get_feature_names_out()))
    if out.capsules is not None:
        np.testing.assert_allclose(features, out.capsules.detach().flatten(1), atol=1e-5)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).transform(X), features)


def test_it_leaves_no_files_and_prints_nothing(tmp_path, monkeypatch, capfd):
    quick().fit(*bars())  # torch makes a cache folder of its own on first use.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert quick().fit(*bars()).score(*bars(seed=1)) == 1
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "classes",
    [
        np.array([10, 2, -1], np.int16),
        np.array([True, False]),
        np.array([2.0, 10.0]),
        np.array(["01", "1", " 1", "a|b", ""]),
        np.array(["é", "b"], object),
    ],
    ids=str,
)
def test_labels_come_back_as_they_were_given(classes):
    X, indices = bars(60, range(len(classes)))
    found = quick("logits", epochs=8).fit(X, classes[indices]).predict(X)
    assert found.dtype == classes.dtype and found.tolist() == classes[indices].tolist()


def test_every_layout_of_the_same_images_gives_the_same_model():
    grey, y = bars()
    X = np.stack([grey, grey[:, ::-1], grey // 2], axis=1)[..., :10]
    last = X.transpose(0, 2, 3, 1)
    expected = quick().fit(X, y).predict_proba(X)
    for rows, keywords in [
        (last, {}),
        (torch.from_numpy(X / 255).requires_grad_(), {}),
        (X.reshape(48, -1), {"input_shape": (3, 12, 10)}),
        (pd.DataFrame(last.reshape(48, -1)), {"input_shape": (12, 10, 3)}),
    ]:
        found = quick(**keywords).fit(rows, pd.Series(y)).predict_proba(rows)
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "keywords", "expected"),
    [
        ((144,), {}, (1, 12, 12)),
        ((144,), {"dims": 1}, (1, 144)),
        ((144,), {"dims": 1, "input_shape": (2, 72)}, (2, 72)),
        ((144,), {"input_shape": (9, 16)}, (1, 9, 16)),
        ((72, 2), {"dims": 1}, (2, 72)),
        ((4, 6, 6), {"dims": 3}, (1, 4, 6, 6)),
    ],
)
def test_the_shape_that_the_network_gets(shape, keywords, expected):
    X, y = bars()
    fitted = quick(epochs=1, **keywords).fit(X.reshape(48, *shape), y)
    assert fitted.model_.config.input_shape == expected


@pytest.mark.parametrize(
    ("shape", "keywords", "message"),
    [
        ((140,), {}, "give input_shape.*dims=1 for signals"),
        ((192,), {}, "give input_shape"),
        ((144,), {"input_shape": (10, 10)}, r"input_shape is \(10, 10\), but"),
        ((9, 16), {"input_shape": (16, 9)}, r"input_shape is \(16, 9\), but"),
        ((3, 8, 3), {}, "channels first or last"),
        ((144,), {"dims": 1, "pixel_range": (0, 1)}, "does not apply to signals"),
        ((144,), {"dims": 4}, "expected 1, 2 or 3"),
        ((144,), {"model": "capsnett"}, "unknown model"),
    ],
)
def test_what_is_unclear_is_an_error(shape, keywords, message):
    estimator = quick(**keywords)
    with pytest.raises(TorchcapsError, match=message):
        estimator.fit(np.zeros((8, *shape)), np.arange(8) % 2)
    assert not estimator.__sklearn_is_fitted__()


def test_other_rows_than_in_fit_are_an_error():
    X, y = bars()
    with pytest.raises(TorchcapsError, match=r"\(12, 10\), but in fit they had \(12, 12\)"):
        quick(epochs=1).fit(X, y).predict(X[..., :10])


def test_values_far_outside_those_of_training_are_neither_clipped_nor_refused():
    X, y = bars()
    pipeline = make_pipeline(StandardScaler(), quick("logits")).fit(X.reshape(48, -1), y)
    assert pipeline.score(bars(seed=1)[0].reshape(48, -1), y) == 1
    row = X[:1].reshape(1, -1).astype(float)
    zero, far, farther = (pipeline.decision_function(row * each) for each in (0, 100, -200))
    np.testing.assert_allclose(farther - zero, -2 * (far - zero), rtol=1e-3)


@pytest.mark.parametrize("kind", [np.uint8, np.float32])
def test_bytes_and_fractions_are_not_taken_for_each_other(kind):
    X, y = bars()
    X[0] //= 64  # One dark picture among them.
    whole, fractions = X.astype(kind), X / 255
    for first, then in [(fractions, whole), (fractions, whole * 0.99), (whole, fractions)]:
        fitted = quick(epochs=1).fit(first, y)
        for plausible in (first * 1.5, first * 0.1, first * 0):
            fitted.predict(plausible)
        with pytest.raises(TorchcapsError, match="scale X as it was in fit"):
            fitted.predict(then)


def test_a_saved_model_answers_bright_input_as_its_estimator_does(tmp_path):
    X, y = bars()
    fitted, bright = quick("logits", epochs=1, learning_rate=1e-3).fit(X / 255, y), X / 100
    save(fitted.model_, tmp_path)
    scores = [list(each["scores"].values()) for each in predict(tmp_path, bright, progress=False)]
    np.testing.assert_allclose(scores, fitted.predict_proba(bright), atol=1e-5)


def test_a_pickle_from_a_device_that_is_missing_predicts_on_the_cpu():
    X, y = bars()
    fitted = quick("capsnet", options=TINY["capsnet"], epochs=1, learning_rate=1e-3).fit(X, y)
    fitted.set_params(device="cuda:99", backend="triton")
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(fitted)).transform(X), fitted.transform(X)
    )


def test_a_grid_search_and_a_pipeline_on_the_capsules():
    X, y = bars()
    grid = {"learning_rate": [1e-9, 0.05], "options": [{"size": 2}]}
    search = GridSearchCV(quick(), grid, cv=2, scoring="roc_auc_ovr").fit(X, y)
    assert search.best_params_["learning_rate"] == 0.05
    assert search.transform(X).shape == (48, 3 * 2)
    assert cross_val_score(make_pipeline(quick(), LogisticRegression()), X, y, cv=2).min() == 1


def test_groups_reach_the_validation_split():
    X, y = bars(90)
    groups = np.arange(90) // 10
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = quick(epochs=1).set_fit_request(groups=True)
        found = cross_validate(
            estimator, X, y, cv=GroupKFold(3), params={"groups": groups}, return_estimator=True
        )
    assert {each.history_[0]["validation_count"] for each in found["estimator"]} == {10}
    assert quick(epochs=1).fit(X[:60], y[:60]).history_[0]["validation_count"] == 6


def test_a_pickle_brings_the_users_network_to_a_process_that_lacks_it():
    X, y = bars()
    fitted = quick().fit(X, y)
    pickles = [pickle.dumps(each) for each in (fitted, clone(fitted))]
    del registry._MODELS["capsules"]
    np.testing.assert_array_equal(pickle.loads(pickles[0]).transform(X), fitted.transform(X))
    del registry._MODELS["capsules"]
    refitted = pickle.loads(pickles[1]).fit(X, y)
    np.testing.assert_array_equal(refitted.transform(X), fitted.transform(X))


def test_a_pickle_of_format_1_keeps_its_network():
    folder = Path(__file__).parent / "fixtures/format_1_estimator"
    with np.load(folder / "expected.npz") as expected:
        found = pickle.loads((folder / "em.pickle").read_bytes()).predict_proba(expected["X"])
        np.testing.assert_allclose(found, expected["probabilities"], rtol=0, atol=1e-5)
