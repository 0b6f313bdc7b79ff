"""Records of format 1 are read in today's form, and rewritten only when their work goes on."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from support.networks import register_own_head
from support.runs import train_tiny

from torchcaps import TorchcapsError, load
from torchcaps.checkpoint import layout, read_run
from torchcaps.checkpoint.migration import upgraded_run
from torchcaps.checkpoint.provenance import data_record
from torchcaps.checkpoint.shipped import SHIPPED, run_folder
from torchcaps.comparison import compare
from torchcaps.settings import flattened, parse
from torchcaps.training import evaluate, train
from torchcaps.training.learner import Learner
from torchcaps.training.recipe import Recipe

FIXTURES = Path(__file__).parents[1] / "fixtures"
FIRST, LAST = FIXTURES / "format_1", FIXTURES / "format_1_uses"
RUNS = [path.parent for folder in (FIRST, LAST) for path in sorted(folder.rglob("run.json"))]

pytestmark = pytest.mark.filterwarnings("ignore::torchcaps.TorchcapsWarning")


def stored(folder, name="run.json"):
    return json.loads(Path(folder, name).read_text())


def keys(record):
    training = record["training"]
    recipe = {key for key in flattened(training["recipe"]) if not key.startswith("options.")}
    return set(record), set(training), set(training["data"]), recipe


def content(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return stored(train_tiny(tmp_path_factory.mktemp("run"), epochs=1))


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.relative_to(FIXTURES).as_posix())
def test_an_old_record_gets_the_keys_of_a_new_one_and_trains_as_it_did(run, new):
    old = stored(run)
    record = upgraded_run(old)
    assert old == stored(run) and old["format_version"] == 1
    assert keys(record) == keys(new)
    assert (record["format_version"], record["task"]) == (2, "classify")
    then = parse(Recipe, old["training"]["recipe"] | {"batch_norm": "running"})
    assert parse(Recipe, record["training"]["recipe"]) == then
    assert upgraded_run(record) == record


def test_a_new_record_and_the_shipped_ones_are_of_format_2(new):
    for record in [new, *(stored(run_folder(name)) for name in SHIPPED)]:
        assert (record["format_version"], record["task"]) == (2, "classify")
        assert keys(record) == keys(new)


def test_what_the_first_release_did_not_record_is_null():
    known = asdict(data_record(read_run(FIRST / "cnn")))
    unknown = {"test", "location", "options", "checksums", "files", "fold", "centred"}
    assert {key for key, value in known.items() if value is None} == unknown


def test_a_flag_that_was_stored_as_false_was_not_given():
    record = stored(LAST / "groups")
    flags = {"group_folders": False, "skip_damaged": False, "channels_last": False}
    record["training"]["data"]["options"] = flags
    assert upgraded_run(record)["training"]["data"]["options"] == {"channels_last": False}


@pytest.mark.parametrize("key", ["recipe", "data"])
def test_a_damaged_old_record_is_named(tmp_path, key):
    record = stored(FIRST / "cnn")
    record["training"][key] = 3
    (tmp_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(TorchcapsError, match=r"run\.json is damaged"):
        read_run(tmp_path)


@pytest.mark.parametrize(("folder", "name"), [(FIRST, "cnn"), (LAST, "groups")])
def test_reading_leaves_the_folder_alone(tmp_path, monkeypatch, folder, name):
    monkeypatch.chdir(copy := shutil.copytree(folder, tmp_path / "copy"))
    before = content(copy)
    load(name)
    assert evaluate(name, split="all", progress=False)["training_image_count"] > 0
    assert content(copy) == before


def test_the_first_release_resumes_into_format_2_and_goes_on_without_groups(tmp_path, monkeypatch):
    run, data = shutil.copytree(FIRST / "interrupted", tmp_path / "run"), tmp_path / "grouped.npz"
    with np.load(FIRST / "bars.npz") as arrays:
        np.savez(data, **arrays, groups=np.arange(48) // 4)
    keywords = stored(FIRST, "expected.json")["resume_with"] | {"device": "cpu", "resume": True}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Learner, "step", lambda *_: 1 / 0)
        train(data=data, out=run, **keywords)
    assert stored(run)["format_version"] == layout.FORMAT_VERSION
    finished = train(data=data, out=run, **keywords)
    assert (data_record(finished).validation, data_record(finished).grouping) == (5, "none")
    assert train(data=data, out=run, **keywords) == finished
    assert evaluate(run, progress=False)["data_changed"] is False


def test_a_comparison_continues_into_format_2_without_training(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(LAST, tmp_path / "copy"))
    monkeypatch.delattr(Learner, "step")
    register_own_head()
    result = compare(out="comparison", **stored(LAST, "expected.json")["comparison"])
    assert [row["error"] for row in result["rows"]] == [None, None]
    before = stored(LAST / "comparison", "comparison.json")
    after = stored("comparison", "comparison.json")
    assert after.pop("networks").keys() == before["rows"].keys()
    assert after == before | {"format_version": 2}
