"""Signals and volumes through the command line."""

import json

import numpy as np
import pytest
import torch
from support.datasets import noise, waves, write_table
from support.medical import write_nifti
from support.runs import RECIPE, tiny_command, train_tiny

from torchcaps import cli, load
from torchcaps.checkpoint import read_run

pytestmark = pytest.mark.filterwarnings("ignore::torchcaps.TorchcapsWarning")
SHAPES = {1: (1, 40), 3: (1, 12, 12, 12)}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """For each number of axes, a folder with 32 training and 8 test inputs in two classes."""
    root = tmp_path_factory.mktemp("dims")
    for seed, (split, count) in enumerate((("train", 32), ("test", 8))):
        rows = [[str(n % 2), *map(str, row)] for n, row in enumerate(waves(count, seed=seed))]
        write_table(root / "1" / f"Waves_{split.upper()}.tsv", rows, "\t")
        for n, volume in enumerate(noise(count, 12, 12, 12, seed=seed) // 8):
            volume[6 * (n % 2) :][:6] += 200
            write_nifti(root / "3" / split / str(n % 2) / f"{n}.nii", volume)
    return {dims: root / str(dims) for dims in SHAPES}


def evaluated(run, capsys, *flags):
    capsys.readouterr()
    assert cli.main(["evaluate", str(run), "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("dims", SHAPES)
@pytest.mark.parametrize("model", ["capsule-head", "pooled-head", "capsnet", "ar-capsnet", "cnn"])
def test_each_model_trains_and_is_evaluated_without_the_flag(
    model, dims, sources, tmp_path, capsys
):
    assert cli.main([*tiny_command(tmp_path, sources[dims], model, 1), f"--dims={dims}"]) == 0
    assert read_run(tmp_path).preprocessing.shape == SHAPES[dims]
    own = evaluated(tmp_path, capsys)
    named = evaluated(tmp_path, capsys, "--data", str(sources[dims]))
    assert own["confusion_matrix"] == named["confusion_matrix"]
    assert np.sum(own["confusion_matrix"]) == 8


@pytest.mark.parametrize("dims", SHAPES)
def test_the_default_model_learns(dims, sources, tmp_path, capsys):
    flags = ["--dims", str(dims), "--data", str(sources[dims]), "--out", str(tmp_path)]
    small = ["--option=stem_channels=8", "--recipe", RECIPE, "--batch-size=8", "--epochs=10"]
    assert cli.main(["train", *flags, *small]) == 0
    assert load(tmp_path).name == "capsule-head"
    assert evaluated(tmp_path, capsys)["accuracy"] == 1


@pytest.mark.parametrize("dims", SHAPES)
def test_a_resumed_run_ends_as_an_unbroken_one(dims, sources, tmp_path, capsys):
    class StopError(Exception):
        pass

    def stop(epoch):
        if epoch.number == 2:
            raise StopError

    whole, broken = tmp_path / "whole", tmp_path / "broken"
    with pytest.raises(StopError):
        keywords = {"epochs": 3, "data_options": {"dims": dims}, "callbacks": [stop]}
        train_tiny(broken, "capsule-head", sources[dims], **keywords)
    for out in (whole, broken):
        command = tiny_command(out, sources[dims], "capsule-head", 3)
        assert cli.main([*command, f"--dims={dims}", "--resume"]) == 0
    assert capsys.readouterr().err.count("Resuming after step") == 1
    torch.testing.assert_close(load(broken).state_dict(), load(whole).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("dims", "size"), [(1, "24"), (3, "8x10x12")])
def test_fine_tuning_takes_the_runs_axes_and_size(dims, size, sources, tmp_path):
    first, second = (tiny_command(tmp_path / name, sources[dims], epochs=1) for name in "ab")
    assert cli.main([*first, f"--dims={dims}", f"--image-size={size}"]) == 0
    assert cli.main([*second, "--init", str(tmp_path / "a")]) == 0
    assert read_run(tmp_path / "b").preprocessing.shape == (1, *map(int, size.split("x")))
