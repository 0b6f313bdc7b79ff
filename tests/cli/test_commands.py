import csv
import io
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image
from support.runs import bars, save_bars, tiny_command

from torchcaps import load
from torchcaps.checkpoint import read_run
from torchcaps.cli import main
from torchcaps.cli.values import assignments
from torchcaps.inference import prediction

NAMES = ("[red]top[/]", "=middle", "bottom\x1b[2J")
FAMILIAR = ("familiar", "familiarity")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds bars.npz, a run trained on it, and one picture of each class."""
    folder = tmp_path_factory.mktemp("commands")
    data = save_bars(folder / "bars.npz", classes=NAMES)
    assert main([*tiny_command(folder / "run", data, "capsnet", 10), "--lr", "0.02"]) == 0
    (folder / "pictures").mkdir()
    for index, image in enumerate(bars(3, seed=1)[0]):
        Image.fromarray(image).save(folder / f"pictures/{index}.png")
    return folder


@pytest.fixture
def command(folder, capsys, monkeypatch):
    monkeypatch.chdir(folder)

    def run(line):
        capsys.readouterr()
        status = main(line.split() if isinstance(line, str) else line)
        return status, *capsys.readouterr()

    return run


def test_train_passes_its_flags_on(command, tmp_path):
    flags = "--image-size 10x14 --fit pad --pixel-range 0 240 --seed 3"
    flags += " --set augmentation.flip=true --set optimizer=adamw --option dropout=.5"
    status, out, err = command(
        [*tiny_command(tmp_path, "bars.npz", recipe="paper"), *flags.split()]
    )
    assert status == 0 and out.startswith(f"{tmp_path} holds the cnn") and out.count("\n") == 1
    assert "43 training and 5 validation images of 1×10×14" in err and "Epoch 2/2: loss" in err
    run = read_run(tmp_path)
    assert (run.preprocessing.fit, run.preprocessing.pixel_range) == ("pad", (0, 240))
    recipe = run.training["recipe"]
    assert (recipe["schedule"], recipe["optimizer"]) == ("exponential", "adamw")
    assert (recipe["augmentation"]["flip"], run.options["dropout"]) == (True, 0.5)
    assert run.training["seed"] == 3


def test_train_takes_the_sample_by_default_and_the_model_of_init(command, tmp_path):
    flags = ["--init", "run", "--epochs", "1", "--batch-size", "1200", "--out", str(tmp_path)]
    assert command(["train", *flags])[0] == 0
    run = read_run(tmp_path)
    assert (run.model, run.training["data"]["source"]) == ("capsnet", "mnist-sample")
    assert run.class_names == tuple("0123456789")


def test_values_on_the_command_line():
    given = ["a=1", "b=1e-3", "c=False", "d=8,8", "e=[2, 3]", "f=one-cycle", "g-h=none"]
    expected = {"a": 1, "b": 1e-3, "c": False, "d": [8, 8], "e": [2, 3], "f": "one-cycle"}
    assert assignments("--set", given) == expected | {"g_h": None}


def test_evaluate(command):
    status, out, err = command("evaluate run --data bars.npz --split all --json")
    result = json.loads(out)
    assert (status, result["accuracy"], result["count"]) == (0, 1, 48)
    assert "includes training images" in err
    _, out, _ = command("evaluate run --data bars.npz --split all")
    assert "Accuracy: 100% of 48 images (95% interval 92% to 100%)" in out
    assert "precision" in out and "Confusion" in out
    assert command("evaluate run")[1].startswith("On the validation split, which picked")
    assert "[red]top[/]" in out and "\x1b" not in out


def test_evaluate_and_report_take_the_runs_own_data_by_default(command, tmp_path, monkeypatch):
    run = tmp_path / "run"
    assert command(tiny_command(run, "bars.npz"))[0] == 0
    _, out, err = command(["evaluate", str(run), "--json"])
    assert json.loads(out)["count"] == 5 and "bars.npz, as in training" in err
    _, out, _ = command(["report", str(run), "--json", "--samples", "2"])
    assert json.loads(out)["data"]["source"] == "bars.npz"
    monkeypatch.chdir(tmp_path)
    save_bars("bars.npz", 6)
    assert json.loads(command("evaluate run --json")[1])["count"] == 5


def test_predict(command):
    status, out, err = command("predict run pictures/2.png pictures --json --capsules")
    lines = [json.loads(line) for line in out.splitlines()]
    assert (status, err) == (0, "")
    assert [line["label"] for line in lines[1:3]] == list(NAMES[:2])
    assert list(lines[0]) == ["path", "label", "score", "scores", "capsules", *FAMILIAR, "row"]
    assert lines[0]["path"] == "pictures/2.png"
    _, out, _ = command("predict run pictures")
    assert out.startswith("pictures/0.png  [red]top[/]  (") and "\x1b" not in out
    assert "warning: the model learned light on dark" in command("predict run pictures --invert")[2]


def test_predict_writes_csv(command, tmp_path):
    _, out, _ = command("predict run pictures --csv -")
    assert [row["label"] for row in csv.DictReader(io.StringIO(out))][:2] == [NAMES[0], "'=middle"]
    assert command(["predict", "run", "pictures", "--csv", str(tmp_path / "out.csv")])[:2] == (
        0,
        "",
    )
    assert (tmp_path / "out.csv").read_text() == out


def test_info(command):
    facts = json.loads(command("info --json")[1])
    assert facts["torch"] == torch.__version__
    out = command("info")[1]
    for name, backend in facts["backends"].items():
        state = "available" if backend["available"] else f"not available: {backend['reason']}"
        assert f"{name}: {state}" in out


def test_info_names_the_instruction_set_or_what_is_missing(command, monkeypatch):
    backends = {
        "cpu": {"available": True, "instruction_set": "avx2"},
        "triton": {"available": False, "reason": "no card"},
    }
    monkeypatch.setattr("torchcaps.training.system.describe_backends", lambda: backends)
    assert command("info")[1].splitlines()[-2:] == [
        "  cpu: available, instruction set avx2",
        "  triton: not available: no card",
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "trian"),
        ("train", "--out"),
        ("train --out new --epochs many", "many"),
        ("train --out new --epochs -1", "at least 1"),
        ("train --out new --model resnet", "capsnet, ar-capsnet, ar-capsnet-small, capsnet-small"),
        ("train --out new --minutes 0", "above 0"),
        ("train --out new --minutes 1 --epochs 1", "give one"),
        ("train --out new --data multimnist:absent", "'absent' is neither"),
        ("train --out new --data absent", "absent"),
        ("train --out new --option iterations", "KEY=VALUE"),
        ("train --out new --set epoch=3", "did you mean 'epochs'"),
        ("train --out new --image-size big", "HEIGHTxWIDTH"),
        ("train --out new --recipe absent.toml", "absent.toml"),
        ("train --out bars.npz/run", "bars.npz"),
        ("train --out run", "--resume"),
        ("evaluate absent", "does not exist"),
        ("evaluate run --batch-size 0", "at least 1"),
        ("predict run", "IMAGES"),
        ("predict run absent.png", "absent.png"),
        ("predict run run/run.json", "not an image"),
        ("predict run pictures --capsules", "--json or --csv"),
        ("predict run pictures --csv bars.npz", "not a file of predictions"),
        ("predict run pictures --csv bars.npz/out.csv", "is not a folder that is writable"),
    ],
)
def test_a_mistake_gets_a_line_or_two_and_a_status(command, folder, line, message):
    status, out, err = command(line)
    assert status in (1, 2) and out == ""
    assert err.startswith("error: ") and message in err and err.count("\n") <= 2
    assert not (folder / "new").exists()


def test_help_does_not_import_torch():
    program = """if True:
        import sys
        from torchcaps.cli import main
        for command in ([], ["train"], ["evaluate"], ["predict"], ["report"], ["export"], ["info"]):
            assert main([*command, "--help"]) == 0
        sys.exit("torch" in sys.modules)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Usage: torchcaps") == 7


def test_a_run_loads_in_a_new_process_from_its_path_alone(folder, tmp_path):
    picture = folder / "pictures/0.png"
    arguments = [sys.executable, "-m", "torchcaps", "predict", folder / "run", picture, "--json"]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, check=True)
    model = load(folder / "run")
    expected = model(model.preprocess(Image.open(picture))[None]).scores[0].tolist()
    assert list(json.loads(done.stdout)["scores"].values()) == pytest.approx(expected, abs=1e-5)


def test_predict_says_what_is_familiar_and_shows_the_evidence(command, tmp_path):
    flags = ["--json", "--csv", str(tmp_path / "out.csv"), "--explain", str(tmp_path / "why")]
    status, out, err = command(["predict", "run", "pictures", "pictures/0.png", *flags])
    results = [json.loads(line) for line in out.splitlines()]
    assert status == 0 and "Wrote 4 rows" in err and "Wrote 4 pictures" in err
    assert {result["evidence"] for result in results} == set(map(str, tmp_path.glob("why/*")))
    threshold = read_run("run").familiarity_threshold
    rows = csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text()))
    lines = command("predict run pictures pictures/0.png")[1].splitlines()
    for result, row, line in zip(results, rows, lines, strict=True):
        assert result["familiar"] is (result["score"] >= threshold)
        assert [json.loads(row[key]) for key in FAMILIAR] == [result[key] for key in FAMILIAR]
        assert line.endswith(")  familiar" if result["familiar"] else ")  not familiar")
        with Image.open(row["evidence"]) as picture:
            assert picture.text["Source"] == result["path"]
    assert command("predict ar-capsnet-small.mnist pictures/0.png")[1].endswith(")\n")


@pytest.mark.parametrize("form", ["", "--json", "--csv -"])
def test_predict_prints_a_batch_before_it_scores_the_next(command, monkeypatch, capsys, form):
    printed, real = [], prediction._answers

    def answers(*arguments):
        printed.append(capsys.readouterr().out.count("pictures/"))
        return real(*arguments)

    monkeypatch.setattr(prediction, "_answers", answers)
    assert command(f"predict run pictures --batch-size 1 {form}")[0] == 0
    assert printed == [0, 1, 1]


@pytest.mark.parametrize("line", ["info", "--help", "evaluate run", "predict run pictures --csv -"])
def test_a_closed_standard_output_is_no_error(command, monkeypatch, line):
    monkeypatch.setattr(sys, "stdout", None)  # As Python starts after `>&-`.
    assert command(line)[0] == 0


def test_warnings_do_not_join_the_results_when_standard_error_is_closed(command, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert json.loads(command("evaluate run --json")[1])["count"] == 5


def test_a_reader_that_has_left_gets_no_traceback(command, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:  # Closing it would raise, if any output still waited.
        monkeypatch.setattr(sys, "stdout", pipe)
        assert command("predict run pictures --json") == (141, "", "")


def test_a_run_of_an_unknown_model_points_to_import(command, tmp_path):
    run = shutil.copytree("run", tmp_path / "run")
    (run / "run.json").write_text((run / "run.json").read_text().replace('"capsnet"', '"mine"'))
    for name, *rest in ["evaluate"], ["predict", "pictures"], ["export", "--out", "a.onnx"]:
        status, _, err = command([name, str(run), *rest])
        assert status == 1 and "'mine'" in err and "--import" in err
