"""The manual's pages and code blocks, and the real parser of the command line."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from cyclopts import App

from torchcaps import cli

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    language: str
    code: str
    lines_above: int


def blocks(page):
    text = page.read_text(encoding="utf-8")
    return [
        Block(
            found[2],
            re.sub(f"(?m)^{found[1]}", "", found[3]),
            text.count("\n", 0, found.start(3)),
        )
        for found in FENCE.finditer(text)
    ]


def run_python(page, block, variables):
    """Runs a block so that a traceback shows the page's own lines."""
    exec(compile("\n" * block.lines_above + block.code, str(page), "exec"), variables)


@cache
def command_line():
    """The application that `main` builds, caught before it runs."""
    with mock.patch.object(App, "__call__", autospec=True) as call:
        cli.main([])
    return call.call_args.args[0]


def commands():
    """Each command's positional arguments and flags."""
    app = command_line()
    arguments = {
        name: app[name].assemble_argument_collection(default_parameter=app.default_parameter)
        for name in app
        if not name.startswith("-")
    }
    return {name: [n for each in found for n in each.names] for name, found in arguments.items()}
