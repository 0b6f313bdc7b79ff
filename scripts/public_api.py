"""Prints the public API as a stub: what each package lists in `__all__`, with its arguments.

    python scripts/public_api.py > tests/fixtures/released_api.pyi

Run that for a release, once the tests have passed against the last one. `griffe check` would need
the released commit, which a shallow checkout lacks, and would take private modules for public.
"""

import inspect
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from importlib import import_module
from typing import Any

import torchcaps

INTERNAL = {"torchcaps.tasks"}
# Their constructors are not public: only the library or a subclass calls them.
MADE_BY_THE_LIBRARY = {"Classifier", "RoutingAlgorithm", "Split"}

Further = Mapping[str, Sequence[str]]


def packages() -> list[str]:
    found = pkgutil.iter_modules(torchcaps.__path__, "torchcaps.")
    names = [each.name for each in found if each.ispkg and "._" not in each.name]
    return ["torchcaps", *(name for name in names if name not in INTERNAL)]


def public(package: str) -> dict[str, Any]:
    module = import_module(package)
    return {name: getattr(module, name) for name in module.__all__}


def further_keywords() -> Further:
    """The documented keywords that functions take through `**`."""
    from torchcaps.data import DataOptions, ReadingOptions
    from torchcaps.training import TrainingOptions

    shared = [*inspect.signature(TrainingOptions).parameters, *DataOptions.names()]
    return {
        "train": shared,
        "compare": shared,
        "load_data": DataOptions.names(),
        "evaluate": ReadingOptions.names(),
        "predict": ReadingOptions.names(),
        "make_report": ReadingOptions.names(),
    }


def stub(further: Further) -> str:
    """Each package is a class in it. Types and the values of defaults are left out."""
    lines = ["# Written by scripts/public_api.py."]
    for package in packages():
        lines.append(f"class {package.replace('.', '_')}:")
        for name, thing in public(package).items():
            lines += [f"    {line}" for line in _declaration(name, thing, further)]
    return "\n".join(lines) + "\n"


def _declaration(name: str, thing: Any, further: Further) -> Iterator[str]:
    if inspect.isroutine(thing) and callable(thing):  # A cached property passes for a routine.
        yield f"def {name}{_arguments(thing, further.get(name, ()))}: ..."
    elif not inspect.isclass(thing) or issubclass(thing, Exception):
        yield f"{name}: ..."
    else:
        yield f"class {name}:"
        if name not in MADE_BY_THE_LIBRARY:
            yield f"    def __init__{_arguments(thing, further.get(name, ()))}: ..."
        ours = [each for each in thing.__mro__ if each.__module__.startswith("torchcaps")]
        members = {key for each in ours for key in vars(each) if key[0] != "_" or key == "__call__"}
        yield from (
            f"    {field}: ..."
            for field in sorted(members & {*getattr(thing, "__dataclass_fields__", ())})
        )
        for member in sorted(members - {"extra_repr"}):
            value = getattr(thing, member)
            if isinstance(value, property | cached_property) or inspect.isroutine(value):
                yield from (f"    {line}" for line in _declaration(member, value, {}))


def _arguments(function: Any, further: Sequence[str]) -> str:
    """`**` becomes the keywords that it stands for, or else it would hide any that was removed."""
    found = {}
    for name, each in inspect.signature(function).parameters.items():
        if each.kind is each.VAR_KEYWORD:
            for key in [*further, "further_keywords"]:
                found.setdefault(key, inspect.Parameter(key, each.KEYWORD_ONLY, default=...))
        elif name != "self" and name[0] != "_":
            default = each.empty if each.default is each.empty else ...
            found[name] = inspect.Parameter(name, each.kind, default=default)
    return str(inspect.Signature(list(found.values()))).replace("Ellipsis", "...")


if __name__ == "__main__":
    print(stub(further_keywords()), end="")
