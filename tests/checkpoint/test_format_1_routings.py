"""Routed networks of format 1 stay the networks that they were."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support.networks import register_own_routed

from torchcaps import create_model, load, save
from torchcaps.training import predict, train

FOLDER = Path(__file__).parents[1] / "fixtures/format_1_routings"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore::torchcaps.TorchcapsWarning")


@pytest.fixture(autouse=True)
def _registered(_own_registries):
    register_own_routed()


def assert_answers(run, expected, tolerance):
    found = predict(run, "bars.npz", progress=False)[:4]
    scores = [list(each["scores"].values()) for each in found]
    np.testing.assert_allclose(scores, expected, rtol=tolerance, atol=1e-7)


@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_a_run_gives_its_answers_and_resumes(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "copy"))
    expected = EXPECTED["runs"][name]
    assert_answers(name, expected["scores"], 1e-4)
    # The further steps, on another processor perhaps, magnify its rounding.
    assert_answers(train(out=name, resume=True, **expected["train"]), expected["resumed"], 1e-3)


@pytest.mark.parametrize("expected", EXPECTED["fresh"])
def test_a_seed_gives_the_same_first_weights_under_the_same_names(expected):
    torch.manual_seed(0)
    model = create_model(expected["model"], **expected["options"])
    found = {key: weight.flatten()[[0, 1, -1]].tolist() for key, weight in model.named_parameters()}
    assert list(found) == list(model.state_dict()) == list(expected["weights"])
    torch.testing.assert_close(found, expected["weights"], rtol=1e-5, atol=0)


def test_a_new_run_with_another_routing_is_not_taken_for_an_old_one(tmp_path):
    save(create_model("capsnet", stem_channels=2, channels=2, routing="em"), tmp_path)
    assert load(tmp_path).classes.min_length == 0
