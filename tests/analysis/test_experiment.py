import json
import runpy
from pathlib import Path

import numpy as np
import torch
from support.analysis import noise, saved, tiny

from torchcaps.analysis import measure_equivariance

SCRIPT = Path(__file__).parents[2] / "experiments" / "equivariance.py"


def test_the_tables_hold_every_network_and_control(tmp_path, monkeypatch, capsys):
    model, images, labels = tiny("ar-capsnet"), noise(3), torch.arange(3)
    runs = [saved(tmp_path / "capsules", model), saved(tmp_path / "cnn", tiny("cnn"))]
    np.savez(tmp_path / "data.npz", x=images, y=labels)
    flags = ["--data", tmp_path / "data.npz", "--results", tmp_path / "results.json"]
    monkeypatch.setattr("sys.argv", ["", *map(str, runs + flags)])
    monkeypatch.syspath_prepend(SCRIPT.parent)
    runpy.run_path(str(SCRIPT), run_name="__main__")
    _, ratios, cosines = (
        [line.strip("|").replace("−", "-").split("|") for line in table.splitlines()[2:]]
        for table in capsys.readouterr().out.split("\n\n")
    )
    assert [row[0].strip() for row in ratios] == [
        "capsules",
        "capsules, untrained",
        "cnn, projected to 6",
        "random walk",
        "independent vectors",
    ]
    moved = measure_equivariance(model, images, labels)
    np.testing.assert_allclose(np.array(ratios[0][2:8], float), moved.ratios.mean(0), atol=1e-3)
    recorded = json.loads((tmp_path / "results.json").read_text())["capsules"]
    np.testing.assert_allclose(recorded["mean"], moved.ratios.mean(), atol=1e-4)
    printed = [float(row[4]) for row in cosines[:3]]
    np.testing.assert_allclose(printed, moved.cosines.mean(0), atol=1e-2)
