"""Runs written by the first release. If one of these tests fails, users' runs have broken."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from torchcaps import load
from torchcaps.checkpoint import read_run
from torchcaps.training import train

FOLDER = Path(__file__).parents[1] / "fixtures/format_1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def assert_scores(run, expected, tolerance):
    model = load(run)
    with np.load(FOLDER / "bars.npz") as data:
        images = torch.stack([model.preprocess(image) for image in data["images"][:6]])
    assert model.class_names == (
        ["0", "1", "2"] if model.multi_label else ["bottom", "middle", "top"]
    )
    torch.testing.assert_close(model(images).scores, torch.tensor(expected), rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["capsnet", "ar-capsnet", "cnn", "multi-label", "averaged"])
def test_a_finished_run_gives_its_scores(name):
    assert_scores(FOLDER / name, EXPECTED["scores"][name], 1e-5)
    assert [line["epoch"] for line in read_run(FOLDER / name).metrics] == [1, 2, 3, 4]
    assert load(FOLDER / name).multi_label == (name == "multi-label")


@pytest.mark.filterwarnings("ignore:the weights may differ")
@pytest.mark.parametrize("kind", ["", "-muon"])
def test_an_interrupted_run_resumes(tmp_path, kind):
    run = shutil.copytree(FOLDER / f"interrupted{kind}", tmp_path / "run")
    first = read_run(run).metrics[0]
    keywords = EXPECTED[f"resume_with{kind}"] | {"device": "cpu", "resume": True}
    resumed = train(data=FOLDER / "bars.npz", out=run, **keywords)
    assert resumed.training["finished"]
    # A fresh start would have timed the first epoch anew.
    assert resumed.metrics[0]["step_seconds"] == first["step_seconds"]
    # The further steps, on another processor perhaps, magnify its rounding.
    assert_scores(run, EXPECTED[f"scores_after_resuming{kind}"], 1e-3)
