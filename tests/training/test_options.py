"""The keywords that `train` and `compare` share."""

from functools import partial

import numpy as np
import pytest
from support.runs import RECIPE, bars

from torchcaps import TorchcapsError
from torchcaps.checkpoint import read_run
from torchcaps.comparison import compare
from torchcaps.data import DataOptions
from torchcaps.training import TrainingOptions, train

pytestmark = pytest.mark.filterwarnings("ignore::torchcaps.TorchcapsWarning")

QUICK = {"epochs": 1, "options": {"stem_channels": 4}, "progress": False}


@pytest.mark.parametrize("name", DataOptions.names())
def test_every_data_option_is_a_keyword(name):
    assert TrainingOptions.of({name: 1}) == TrainingOptions.of({"data_options": {name: 1}})
    assert TrainingOptions.of({name: 1}).data_options == {name: 1}


def test_dims_chooses_the_network_and_the_preset(tmp_path):
    signals = np.random.default_rng(0).normal(size=(12, 32)), np.arange(12) % 2
    run = train(data=signals, out=tmp_path, dims=1, **QUICK)
    assert (run.model, run.preprocessing.shape) == ("capsule-head", (1, 32))
    assert run.training["recipe"]["validation_from"] == 1000


def test_compare_reads_its_data_by_keywords_and_by_a_table(tmp_path):
    reading = {"image_size": 8, "data_options": {"fit": "pad"}}
    [row] = compare(["cnn"], bars(), out=tmp_path, recipe=RECIPE, **reading, **QUICK)["rows"]
    preprocessing = read_run(row["runs"][0]["path"]).preprocessing
    assert (preprocessing.shape, preprocessing.fit) == ((1, 8, 8), "pad")


@pytest.mark.parametrize("function", [partial(train, "cnn"), partial(compare, ["cnn"])])
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"epoch": 1}, "unknown keyword 'epoch': did you mean 'epochs'"),
        ({"dim": 1}, "unknown keyword 'dim': did you mean 'dims'"),
        ({"data_options": {"dim": 1}}, "unknown keyword 'dim': did you mean 'dims'"),
        ({"dims": 1, "data_options": {"dims": 3}}, "dims is given both"),
        ({"checkpoint_seconds": -1}, "checkpoint_seconds: expected"),
        ({"recipe": "none"}, "neither a file nor one of"),
    ],
)
def test_a_mistake_shows_before_the_data_is_read(tmp_path, function, keywords, message):
    with pytest.raises(TorchcapsError, match=message):
        function(tmp_path / "absent.npz", out=tmp_path / "out", **keywords)
    assert not (tmp_path / "out").exists()
