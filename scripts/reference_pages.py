"""Writes the tables of docs/commands.md and docs/recipes.md from the help and the recipes."""

import argparse
import inspect
import json
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any
from unittest import mock

from cyclopts import App, Argument

from torchcaps import cli
from torchcaps.models import list_models
from torchcaps.models.registry import model_entry
from torchcaps.settings import flattened

DOCS = Path(__file__).parents[1] / "docs"
START, END = "<!-- Written by scripts/reference_pages.py -->", "<!-- end -->"
PRESETS = {"backbone": "--backbone", "signals": "--dims 1", "volumes": "--dims 3"}


@cache
def command_line() -> App:
    """The application that `main` builds, caught before it runs."""
    with mock.patch.object(App, "__call__", autospec=True) as call:
        cli.main([])
    return call.call_args.args[0]


def command_arguments() -> dict[str, Sequence[Argument]]:
    app = command_line()
    return {
        name: app[name].assemble_argument_collection(
            default_parameter=app.default_parameter, parse_docstring=True
        )
        for name in app
        if not name.startswith("-")
    }


def commands() -> Iterator[str]:
    app, found = command_line(), command_arguments()
    summaries = {
        name: markdown(inspect.cleandoc(app[name].help).split("\n\n")[0]) for name in found
    }
    links = [[f"[`{name}`](#{name})", summary] for name, summary in summaries.items()]
    yield table(["command", "what it does"], links)
    rows = {name: [flag_row(each) for each in found[name] if each.show] for name in found}
    for name in found:
        yield f"## {name}"
        yield summaries[name]
        shared = [row for row in rows[name] if name != "train" and row in rows["train"]]
        yield table(["argument", "default", "meaning"], (r for r in rows[name] if r not in shared))
        if shared:
            yield f"As for [`train`](#train): {', '.join(row[0] for row in shared)}."


def flag_row(argument: Argument) -> list[str]:
    default, meaning = argument.field_info.default, markdown(argument.parameter.help or "")
    if choices := argument.get_choices():
        meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    if argument.required:
        shown = "required"
    elif default is None or default is False or default in ((), inspect.Parameter.empty):
        shown = ""
    else:
        shown = f"`{default}`"
    return [", ".join(f"`{name}`" for name in argument.names), shown, meaning]


def recipes() -> Iterator[str]:
    folder = files("torchcaps.training") / "recipes"
    for name in sorted(file.name.removesuffix(".toml") for file in folder.iterdir()):
        text = (folder / f"{name}.toml").read_text(encoding="utf-8")
        settings = tomllib.loads(text)
        base, presets = settings.pop("base"), settings.pop("presets", {})
        yield f"## {name}"
        summary = markdown(text.splitlines()[0].removeprefix("#"))
        yield summary + ("" if base == "none" else f" It builds on [`{base}`](#{base}).")
        rows = [["every network", assignments(settings)], *own_settings(name)]
        for preset, changes in presets.items():
            flag = f"with `{PRESETS[preset]}`"
            rows.append([f"every network {flag}", assignments(changes)])
            rows += [[f"{models} {flag}", own] for models, own in own_settings(preset)]
        yield table(["for", "settings"], rows)


def own_settings(name: str) -> list[list[str]]:
    """What networks declare under that name; those that declare the same share a row."""
    sharing = defaultdict(list)
    for model in list_models():
        if own := model_entry(model).recipes.get(name):
            sharing[assignments(own)].append(f"`{model}`")
    return [[", ".join(models), own] for own, models in sharing.items()]


def assignments(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"`{key}={json.dumps(value)}`" for key, value in flattened(settings).items())


def markdown(text: str) -> str:
    """Plain help as one line that is safe in a table, with its flags as code."""
    escaped = re.sub(r"([\\|*\[\]])", r"\\\1", " ".join(text.split())).replace("<", "&lt;")
    flag = r"--[a-z][\w-]*(?: [\w.]+=\w+)?"
    return re.sub(f"`[^`]*`|({flag})", lambda m: f"`{m[1]}`" if m[1] else m[0], escaped)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder of the two pages")
    folder = parser.parse_args().docs
    for page, paragraphs in {"commands.md": commands(), "recipes.md": recipes()}.items():
        above, rest = (folder / page).read_text(encoding="utf-8").split(START)
        _, below = rest.split(END)
        text = "\n\n".join([above + START, *paragraphs, END + below])
        (folder / page).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
