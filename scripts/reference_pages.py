"""Writes the tables of docs/commands.md and docs/recipes.md from the help and the recipes."""

import argparse
import inspect
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any
from unittest import mock

from cyclopts import App, Argument

from torchcaps import cli
from torchcaps.models import list_models
from torchcaps.models.registry import default_model
from torchcaps.training.recipe import Recipe
from torchcaps.training.recipe_files import read_recipe

DOCS = Path(__file__).parents[1] / "docs"
START, END = "<!-- Written by scripts/reference_pages.py -->", "<!-- end -->"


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
    for name, arguments in found.items():
        yield f"## {name}"
        yield summaries[name]
        rows = [flag_row(argument) for argument in arguments if argument.show]
        yield table(["argument", "default", "meaning"], rows)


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
    shipped = {
        file.name.removesuffix(".toml"): file
        for file in (files("torchcaps.training") / "recipes").iterdir()
        if file.name.endswith(".toml")
    }
    bare = flattened(asdict(Recipe()))
    for name, file in sorted(shipped.items()):
        yield f"## {name}"
        yield markdown(file.read_text(encoding="utf-8").splitlines()[0].removeprefix("#"))
        values = {model: flattened(asdict(read_recipe(name, model, {}))) for model in list_models()}
        common, varying = [], []
        for key in dict.fromkeys(key for each in values.values() for key in each):
            cells = [toml_value(each.get(key)) for each in values.values()]
            if len(set(cells)) > 1:
                varying.append([f"`{key}`", *cells])
            elif cells[0] != toml_value(bare.get(key)):
                common.append([f"`{key}`", cells[0]])
        yield table(["key", "every network"], common)
        if varying:
            yield table(["key", *(f"`{model}`" for model in values)], varying)
        if name == "default":
            yield from situations()


def situations() -> Iterator[str]:
    """What changes for the model that `train` then takes."""
    flags = {"backbone": "--backbone", "signals": "--dims 1", "volumes": "--dims 3"}
    model = default_model("backbone")
    plain, *changed = (
        flattened(asdict(read_recipe("default", model, {}, None, each))) for each in (None, *flags)
    )
    keys = [key for key in plain if any(each[key] != plain[key] for each in changed)]
    yield f"These flags change it, here for `{model}`:"
    rows = [[f"`{key}`", *(toml_value(each[key]) for each in changed)] for key in keys]
    yield table(["key", *(f"`{flag}`" for flag in flags.values())], rows)


def flattened(settings: dict[str, Any]) -> dict[str, Any]:
    """Keys as `--set` takes them, such as `augmentation.shift`."""
    flat = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": each for inner, each in value.items()}
        else:
            flat[key] = value
    return flat


def toml_value(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else json.dumps(value)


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
