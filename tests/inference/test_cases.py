"""A run knows its data."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from support.datasets import write_class_folders
from support.patients import write_patients
from support.runs import bars, save_bars, train_tiny

from torchcaps import TorchcapsError, TorchcapsWarning, load, save
from torchcaps.analysis import make_report
from torchcaps.data import load_data
from torchcaps.inference import evaluate

OPTIONS = {"label_column": "checked", "split_column": "part", "group_column": "patient"}
VALIDATED = {"validation": 0.25}


def write_table(folder, seed=0, headings="file,label,checked,part,patient", patient="p"):
    """24 pictures, of which 8 are for testing. Those are `checked` as 6 top, but `label`led 2."""
    folder.mkdir(parents=True)
    lines = [headings]
    for index, image in enumerate(bars(24, seed=seed)[0]):
        Image.fromarray(image).save(folder / f"{index}.png")
        label, checked = ("top", "low") if index % 4 == 0 else ("low", "top")
        part = "test" if index >= 16 else "train"
        lines.append(f"{index}.png,{label},{checked},{part},{patient}{index // 2}")
    (folder / "list.csv").write_text("\n".join(lines))
    return folder / "list.csv"


def tops(result):
    return result["classes"]["top"]["count"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write_table(folder / "data")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train_tiny("run", data="data/list.csv", epochs=1, data_options=OPTIONS)
    return folder


@pytest.fixture
def project(trained, tmp_path):
    """A copy of the run with its data, whose record no longer leads to the original."""
    copy = shutil.copytree(trained, tmp_path / "project")
    record = json.loads((copy / "run/run.json").read_text())
    record["training"]["data"]["location"]["path"] = str(copy / "data/list.csv")
    (copy / "run/run.json").write_text(json.dumps(record))
    return copy


def test_own_data_is_read_by_the_runs_options_from_any_folder(trained, tmp_path, monkeypatch):
    write_table(tmp_path / "data", seed=1, headings="file,checked,label,part,patient")
    monkeypatch.chdir(tmp_path)
    result = evaluate(trained / "run")
    assert (result["count"], tops(result), result["group_count"]) == (8, 6, 4)
    assert (result["data_changed"], result["may_include_training_images"]) == (False, False)
    assert (result["training_image_count"], result["training_group_image_count"]) == (0, 0)
    assert evaluate(trained / "run", trained / "data/list.csv") == result
    assert tops(evaluate(trained / "run", label_column="label")) == 2


def test_data_that_moved_with_the_run_is_found_and_a_namesake_is_refused(project, monkeypatch):
    moved = project.rename(project.with_name("moved"))
    assert evaluate(moved / "run")["data_changed"] is False
    shutil.rmtree(moved / "data")
    write_table(moved / "data", seed=1)
    monkeypatch.chdir(moved)
    with pytest.raises(TorchcapsError, match=r"holds other data.*--data"):
        evaluate("run")


@pytest.mark.parametrize(("index", "split"), [(3, "train"), (20, "test")])
@pytest.mark.parametrize("what", ["picture", "label"])
def test_changed_data_gets_a_warning(project, index, split, what):
    table = project / "data/list.csv"
    if what == "picture":
        Image.new("L", (12, 12), 99).save(project / f"data/{index}.png")
    else:
        lines = table.read_text().split("\n")
        lines[index + 1] = lines[index + 1].replace("top,low", "_").replace("low,top", "low,low")
        table.write_text("\n".join(lines).replace("_", "top,top"))
    with pytest.warns(TorchcapsWarning, match=f"has changed since training, in its {split} data"):
        assert evaluate(project / "run")["data_changed"] is True


def test_other_data_is_read_by_the_options_that_apply(trained, tmp_path, caplog):
    run = trained / "run"
    assert tops(evaluate(run, write_table(tmp_path / "a", seed=1, patient="q"))) == 6
    plain = write_table(tmp_path / "b", seed=1, headings="file,label,checked,x,y")
    result = evaluate(run, plain)
    assert (result["count"], tops(result), result["may_include_training_images"]) == (24, 18, False)
    assert "--split-column part --group-column patient does not apply" in caplog.text
    lacking = write_table(tmp_path / "c", seed=1, headings="file,label,x,y,z")
    with pytest.raises(TorchcapsError, match="the run's --label-column checked"):
        evaluate(run, lacking)
    assert tops(evaluate(run, lacking, label_column="label")) == 6
    with pytest.raises(TorchcapsError, match="--group-column ward does not apply"):
        evaluate(run, plain, group_column="ward")


def test_trained_images_and_groups_are_left_out(trained, tmp_path):
    table = write_table(tmp_path / "data", seed=1, patient="q")
    for index in range(3):
        shutil.copy(trained / f"data/{index}.png", table.with_name(f"{index + 16}.png"))
    result = evaluate(trained / "run", table)
    assert (result["count"], result["left_out_count"]) == (4, 4)  # With the third one's patient.
    assert evaluate(trained / "run", table, split="all")["training_image_count"] == 3
    table = write_table(tmp_path / "more", seed=2, patient="q")
    table.write_text(table.read_text().replace("q11", "p0"))
    assert evaluate(trained / "run", table)["count"] == 6
    assert evaluate(trained / "run", table, groups=False)["count"] == 8


def test_an_older_run_says_that_it_cannot_know(project, monkeypatch, caplog):
    record = json.loads((project / "run/run.json").read_text())
    data = load_data(project / "data/list.csv", label_column="checked", split_column="part")
    known = {"source": "data/list.csv", "fingerprint": data.without_groups().fingerprint()}
    record["format_version"], record["training"]["data"] = 1, known | {"train": 14, "validation": 2}
    (project / "run/run.json").write_text(json.dumps(record))
    monkeypatch.chdir(project)
    with pytest.warns(TorchcapsWarning, match="cannot know.*--label-column"):
        evaluate("run")
    assert tops(evaluate("run", label_column="checked", split_column="part")) == 6
    assert "cannot know by which options" in caplog.text


def test_data_that_was_loaded_in_python_is_not_guessed_at(trained, tmp_path):
    data = load_data(trained / "data/list.csv", **OPTIONS)
    run = train_tiny(tmp_path / "loaded", data=data, epochs=1)
    with pytest.raises(TorchcapsError, match="loaded in Python"):
        evaluate(run)
    assert tops(evaluate(run, data)) == tops(evaluate(run, **OPTIONS)) == 6
    with pytest.raises(TorchcapsError, match="not on record"):
        evaluate(load(run))


def test_arrays_are_known_by_their_content(tmp_path):
    images, labels = bars()
    run = train_tiny(tmp_path, data=(images, labels), epochs=1)
    with pytest.raises(TorchcapsError, match="'arrays', which is no file"):
        evaluate(run)
    mixed = np.concatenate([images[:6], bars(6, seed=1)[0]])
    assert evaluate(run, (mixed, labels[:12]))["count"] == 6
    assert evaluate(run, (mixed, labels[:12]), split="all")["training_image_count"] == 6


@pytest.mark.parametrize("has_digests", [True, False])
def test_without_a_test_split_the_validation_split_is_scored(tmp_path, has_digests):
    save_bars(tmp_path / "bars.npz", 40)
    run = train_tiny(tmp_path / "run", data=tmp_path / "bars.npz", epochs=1, settings=VALIDATED)
    if not has_digests:
        (run.path / "digests.safetensors").unlink()
    result = evaluate(run)
    assert (result["split"], result["count"], result["picked_weights"]) == ("validation", 10, True)
    assert result["accuracy"] == run.metrics[0]["validation_accuracy"]
    counts = [evaluate(run, split=name)["count"] for name in ("train", "validation", "all")]
    assert counts == [30, 10, 40]
    with pytest.raises(TorchcapsError, match="has no test split"):
        evaluate(run, split="test")


def test_data_that_was_all_trained_on_gets_no_score(tmp_path):
    run = train_tiny(tmp_path, data=bars(), epochs=1, settings={"validation": 0})
    with pytest.raises(TorchcapsError, match=r"compare.*--split all"):
        evaluate(run, bars())
    found = make_report(run, bars(), out=tmp_path / "report.html", samples=2, progress=False)
    assert found["evaluation"] is found["mistakes"] is found["robustness"] is None
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "No scores are shown" in page and "ROC AUC" not in page and 'id="evidence"' in page


def test_compared_runs_are_scored_on_what_neither_trained_on(tmp_path):
    images, labels = bars(30)
    one = train_tiny(tmp_path / "one", data=(images[:12], labels[:12]), epochs=1)
    other = train_tiny(tmp_path / "other", data=(images[6:21], labels[6:21]), epochs=1)
    found = make_report(one, (images, labels), compare=other, samples=1, progress=False)
    assert [each["count"] for each in found["evaluation"].values()] == [9, 9]


def test_a_loaded_model_knows_what_its_run_saw_also_when_it_is_saved_again(trained, tmp_path):
    save(model := load(trained / "run"), tmp_path)
    for each in (model, tmp_path):
        assert evaluate(each, trained / "data/list.csv", label_column="checked")["count"] == 8


def test_a_patient_that_was_trained_on_is_left_out_of_other_data(tmp_path):
    first = write_patients(tmp_path / "first", *bars(8), list("aabbccdd"))
    run = train_tiny(tmp_path / "run", data=first, epochs=1, settings={"validation": 0})
    later = write_patients(tmp_path / "later", *bars(6, seed=1), list("abxxyy"))
    assert evaluate(run, later)["count"] == 4


def test_a_known_patient_is_left_out_however_few_the_other_data_has(tmp_path):
    def write(name, patients, seed):
        images, labels = bars(len(patients), classes="ab", seed=seed)
        return write_class_folders(tmp_path / name, images, np.char.add(labels, patients))

    first = write("first", [f"/P{n % 4}" for n in range(8)], 0)
    run = train_tiny(tmp_path / "run", data=first, epochs=1, settings={"validation": 0})
    assert evaluate(run, write("later", ["/p0", "/p9"] * 3, 1))["count"] == 3


def test_as_many_other_files_of_the_runs_folder_are_new(tmp_path):
    images, labels = bars(12, classes="ab")
    write_class_folders(data := tmp_path / "data", images[:6], labels[:6], ".png")
    write_class_folders(data, images[6:], labels[6:], ".bmp")
    run = train_tiny(tmp_path / "run", data=data, epochs=1, pattern="*.png")
    assert evaluate(run, data, pattern="*.bmp")["count"] == 6


def test_shipped_weights_know_their_training_digits():
    data = load_data("mnist-sample")
    parts = [next(split.batches(8)) for split in (data.train, data.test)]
    mixed = tuple(map(np.concatenate, zip(*parts, strict=True)))
    assert evaluate("efficient-capsnet.mnist", mixed)["count"] == 8


def test_own_data_that_was_all_saved_anew_is_not_taken_for_new_cases(tmp_path):
    images, labels = bars()
    run = train_tiny(tmp_path / "run", data=save_bars(tmp_path / "bars.npz"), epochs=1)
    np.savez(tmp_path / "bars.npz", images=images + 1, labels=labels)
    with pytest.warns(TorchcapsWarning), pytest.raises(TorchcapsError, match="known to be new"):
        evaluate(run)
