"""The manual's pages and code blocks, and the real parser of the command line."""

import re
from pathlib import Path
from typing import NamedTuple

from reference_pages import command_arguments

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


def commands():
    """Each command's positional arguments and flags."""
    return {
        command: [name for argument in arguments for name in argument.names if name != "*"]
        for command, arguments in command_arguments().items()
    }
