"""Programs rely on the released names, arguments and flags. Add to them; never rename or remove."""

import inspect
import re
from dataclasses import make_dataclass

import griffe
import pytest
from public_api import further_keywords, packages, public, stub
from support.docs import ROOT, commands

from torchcaps import checkpoint, training

RELEASED = (ROOT / "tests/fixtures/released_api.pyi").read_text(encoding="utf-8")

COMMANDS = {
    "train": (
        "--out --model --data --seed --init --resume --overwrite --tensorboard --recipe "
        "--epochs --minutes --batch-size --learning-rate --lr --patience --set --option "
        "--backbone --unfreeze --dims --image-size --fit --pixel-range --channels-last "
        "--channels-first --label-column --split-column --group-column --group-folders "
        "--skip-damaged --multi-label --single-label --device --precision --backend "
        "--checkpoint-seconds --import"
    ),
    "evaluate": (
        "RUN --data --json --positive-class --label-column --split-column --group-column "
        "--group-folders --no-group-folders --skip-damaged --no-skip-damaged --channels-last "
        "--channels-first --batch-size --device --precision --import"
    ),
    "compare": (
        "--model --out --data --seeds --folds --seed --json --recipe --epochs --minutes "
        "--metric "
        "--batch-size --learning-rate --lr --patience --set --option --backbone --unfreeze "
        "--dims --image-size --fit --pixel-range --channels-last --channels-first "
        "--label-column --split-column --group-column --group-folders --skip-damaged "
        "--multi-label --single-label --device --precision --backend --checkpoint-seconds "
        "--import"
    ),
    "predict": (
        "RUN IMAGES --json --csv --capsules --explain --fit --invert --skip-damaged "
        "--batch-size --device --import"
    ),
    "report": (
        "RUN --data --out --compare --json --samples --image --seed --device --positive-class"
        " --label-column --split-column --group-column --group-folders --no-group-folders "
        "--skip-damaged --no-skip-damaged --channels-last --channels-first --import"
    ),
    "export": "RUN --out --import",
    "info": "--json --import",
}


def breaking_changes():
    """What `griffe check` finds between the released API and today's."""
    old, new = (griffe.visit("api", None, text) for text in (RELEASED, stub(further_keywords())))
    return [
        " ".join([each.obj.path, getattr(each.old_value, "name", ""), each.kind.value])
        for each in griffe.find_breaking_changes(old, new)
    ]


def test_no_released_name_or_argument_is_lost():
    assert breaking_changes() == []


@pytest.mark.parametrize(
    ("package", "name", "changed", "found"),
    [
        (
            checkpoint,
            "load",
            lambda run, *, device="cpu": None,
            "load backend Parameter was removed",
        ),
        (checkpoint, "load", lambda run, **rest: None, "load device Parameter was removed"),
        (checkpoint, "read_run", lambda run, strict: None, "Parameter was added as required"),
        (checkpoint, "__all__", ["Run", "load", "save"], "read_run Public object was removed"),
        (
            training,
            "TrainingOptions",
            make_dataclass("Few", []),
            "train epochs Parameter was removed",
        ),
    ],
)
def test_a_break_would_be_found(monkeypatch, package, name, changed, found):
    monkeypatch.setattr(package, name, changed)
    assert any(change.endswith(found) for change in breaking_changes())


@pytest.mark.parametrize("command", COMMANDS)
def test_no_released_flag_is_lost(command):
    assert set(COMMANDS[command].split()) <= set(commands()[command])


def test_the_api_reference_has_every_public_name_once_and_no_other():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    listed = [
        public(package)[name] for package, name in re.findall(r"(?m)^::: (\S+)\.(\w+)$", text)
    ]
    things = {thing for package in packages() for thing in public(package).values()}
    assert set(listed) == {thing for thing in things if not inspect.ismodule(thing)}
    assert len(listed) == len(set(listed))
    assert [thing for thing in listed if not thing.__doc__] == []
