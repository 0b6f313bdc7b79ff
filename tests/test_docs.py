"""The manual's code runs, the commands that it only shows would parse, and its site builds."""

import argparse
import importlib
import os
import re
import runpy
import shlex
import socket
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
from cyclopts import CycloptsError
from PIL import Image
from reference_pages import END, START, command_line
from support.docs import FENCE, PAGES, ROOT, blocks, commands, run_python

from torchcaps import cli
from torchcaps.data import load_data

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
RUN, SHOWN = {"python", "bash"}, {"text"}
RUNNABLE = [page for page in PAGES if RUN & {block.language for block in blocks(page)}]
TUTORIAL = ROOT / "docs" / "tutorial.md"


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    """Where a reader starts: no files, no cache and no network."""

    def refuse(*arguments, **keywords):
        pytest.fail("the manual's examples must not need the network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setenv("TORCHCAPS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    (tmp_path / "reader").mkdir()
    monkeypatch.chdir(tmp_path / "reader")
    return Path.cwd()


def run_bash(code):
    """Plain `torchcaps` lines run in this process, which saves importing torch for each."""
    pieces = re.split(r"(?m)^torchcaps ([^|&;<>$*`\n]*)$", code.replace("\\\n", ""))
    for index, piece in enumerate(pieces):
        if index % 2:
            assert cli.main(shlex.split(piece, comments=True)) == 0, f"torchcaps {piece}"
        elif piece.strip():
            subprocess.run(["bash", "-euo", "pipefail", "-c", piece], check=True)


def run_page(page):
    variables = {"__name__": "__main__"}
    for block in blocks(page):
        if block.language == "python":
            run_python(page, block, variables)
        elif block.language == "bash":
            run_bash(block.code)
    return variables


@pytest.mark.parametrize(
    "page", [page for page in RUNNABLE if page != TUTORIAL], ids=lambda page: page.name
)
def test_a_page_runs(page, empty_folder):
    if page.name == "export.md":
        pytest.importorskip("onnxscript")
    run_page(page)


def test_the_tutorial_runs_and_its_pictures_show_what_it_says(empty_folder):
    found = run_page(TUTORIAL)

    a, b = found["v"]
    assert a.norm() > 0.75 and b.norm() < 0.1
    assert a[1].atan2(a[0]).rad2deg().item() == pytest.approx(30, abs=3)
    images, labels = found["test_images"], found["test_labels"]
    for name in ("capsnet", "sharp", "ar_capsnet"):
        assert (found[name](images).scores.argmax(dim=1) == labels).float().mean() > 0.9, name
    error, variance = (found["redrawn"] - images).square().mean(), images.var(dim=0).mean()
    assert error < 0.6 * variance
    shares = found["routing"].maps[-1].mean(axis=(0, 1, 2))
    assert shares.argmax() == 3 and shares.max() < 0.15
    shares = found["chosen"].maps[-1].mean(axis=(0, 1, 2))
    assert shares.argmax() == 3 and shares.max() > 0.2
    assert found["chosen"].largest[0, -1] > 0.5
    assert found["attended"].max() > 0.5

    importlib.import_module("tutorial_pictures").draw(found, empty_folder)
    shown = re.findall(r"\(images/(.*?)\)", TUTORIAL.read_text(encoding="utf-8"))
    assert {path.name for path in empty_folder.iterdir()} == set(shown)


def test_the_picture_of_both_papers_can_be_drawn(tmp_path):
    script, digits = importlib.import_module("papers_picture"), load_data("mnist-sample").train
    few = digits.subset(slice(64))
    models = {name: script.trained(name, few, epochs=1) for name in script.NETWORKS}
    script.draw(models, script.typical(few.images(slice(None))), tmp_path / "papers.png")
    with Image.open(tmp_path / "papers.png") as drawn, Image.open(script.PICTURE) as shown:
        assert drawn.size == pytest.approx(shown.size, rel=0.05)


class Parsed(Exception):
    """Stops a script once it has accepted its arguments."""


def check_script(script, arguments):
    path = ROOT / script
    assert path.is_file(), f"{script} does not exist"
    if not arguments:
        return
    assert "parse_args(" in path.read_text(encoding="utf-8"), f"{script} takes no arguments"
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        parse(parser, arguments)
        raise Parsed

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        mock.patch.object(sys, "path", [str(path.parent), *sys.path]),
        suppress(Parsed),
    ):
        runpy.run_path(str(path), run_name="__main__")


def check_command(line):
    """Checks a line without running it. Prose and unknown programs pass."""
    line = re.sub(r"^(\$ )?(\w+=\S* +)*(\.venv/bin/)?", "", line.strip())
    if not re.match(r"(torchcaps|torchrun|python3?|pytest|pip) |scripts/|\.ci/", line):
        return
    match shlex.split(re.split(r" (?:[|>]|&&) ", line)[0], comments=True):
        case ["torchcaps", *words] | ["python" | "python3", "-m", "torchcaps", *words]:
            if words:
                assert words[0] in {"--help", "--version", *commands()}, line
                command_line().parse_args(words, exit_on_error=False, print_error=False)
        case ["torchrun", *words]:
            launch = importlib.import_module("torch.distributed.run").parse_args(words)
            program = ["python", *["-m"] * launch.module, launch.training_script]
            check_command(shlex.join(program + launch.training_script_args))
        case ["python" | "python3", script, *words] if "/" in script:
            check_script(script, words)
        case ["pip", "install", *words]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            for extras in re.findall(r"\[(.*?)\]", " ".join(words)):
                assert set(extras.split(",")) <= set(project["optional-dependencies"]), line
        case [program, *words]:
            for word in [program, *words]:
                if re.match(r"(scripts|tests|\.ci)/", word):
                    assert any(ROOT.glob(word.split("::")[0])), f"{word} does not exist"


@each_page
def test_the_commands_that_a_page_only_shows_would_parse(page):
    for block in blocks(page):
        assert block.language in RUN | SHOWN, f"the block at line {block.lines_above} is unchecked"
        if block.language in SHOWN:
            for line in block.code.replace("\\\n", "").splitlines():
                check_command(line)

    prose = FENCE.sub("", page.read_text(encoding="utf-8"))
    for span in re.findall(r"`([^`]+)`", prose):
        words = span.split()
        if words[:1] == ["torchcaps"] and words[1:]:
            # A sentence may name a command without its required arguments.
            known = {"--help", "--version", *commands(), *commands().get(words[1], ())}
            assert {words[1], *re.findall(r"(?<= )--[\w-]+", span)} <= known, span
        elif words[1:] or span.startswith(("scripts/", ".ci/")):
            check_command(" ".join(words))


@pytest.mark.parametrize(
    "line",
    [
        "torchcaps fit --out run",
        "torchcaps train --out run --epoch-count 3",
        "torchcaps train --out run --epochs three",
        "OMP_NUM_THREADS=1 .venv/bin/torchcaps export run",
        "torchrun --nproc-per-node 2 -m torchcaps train --out run --nothing",
        "python examples/nothing.py",
        "python examples/routed_stack.py --nothing 1",
        "pip install '.[nothing]'",
        "scripts/test tests/nothing",
    ],
)
def test_a_wrong_command_would_be_noticed(line):
    with pytest.raises((AssertionError, CycloptsError, SystemExit)):
        check_command(line)


def test_the_pages_of_flags_and_recipes_are_up_to_date(tmp_path):
    names = ["commands.md", "recipes.md"]
    pages = {name: (ROOT / "docs" / name).read_text(encoding="utf-8") for name in names}
    for name, text in pages.items():
        emptied = re.sub(f"(?s){START}.*{END}", START + END, text)
        (tmp_path / name).write_text(emptied, encoding="utf-8")

    # In a process of its own, as other tests register models.
    script = "scripts/reference_pages.py"
    subprocess.run([sys.executable, ROOT / script, "--docs", tmp_path], check=True)
    for name, text in pages.items():
        assert (tmp_path / name).read_text(encoding="utf-8") == text, f"run python {script}"

    flags = {flag for each in commands().values() for flag in each}
    assert flags <= set(re.findall(r"`([\w-]+)`", pages["commands.md"]))


@pytest.mark.parametrize("name", ["README.md", "CONTRIBUTING.md"])
def test_links_from_outside_the_site_lead_somewhere(name):
    from markdown.extensions.toc import slugify

    text = (ROOT / name).read_text(encoding="utf-8")
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", text):
        target = ROOT / (file or name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [slugify(heading, "-") for heading in headings], f"{file}#{anchor}"


def test_the_site_builds_strictly_and_loads_nothing_from_the_network(tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    result = subprocess.run(build, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    for page in tmp_path.rglob("*.html"):
        html = page.read_text(encoding="utf-8")
        assert not re.findall(r'<(?:script|link|img)\b[^>]*\b(?:src|href)="(?:https?:)?//', html)
