"""The commands, and how their failures reach the user."""

import inspect
import os
import signal
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter

import torchcaps
from torchcaps.cli.compare import compare
from torchcaps.cli.evaluate import evaluate
from torchcaps.cli.export import export
from torchcaps.cli.info import info
from torchcaps.cli.predict import predict
from torchcaps.cli.report import report
from torchcaps.cli.terminal import messages_shown, tell
from torchcaps.cli.train import train
from torchcaps.errors import TorchcapsError
from torchcaps.plugins import import_plugin

_COMMANDS: Sequence[Callable[..., None]] = (train, evaluate, compare, predict, report, export, info)
_IMPORTS = Annotated[
    tuple[str, ...],
    Parameter(
        name="--import",
        help="A Python file or module that registers your own networks or routings. Repeatable.",
        show_default=False,
        json_list=False,
    ),
]


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status.

    Args:
        arguments: By default those of the process.
    """
    _open_closed_streams()
    app = App(
        name="torchcaps",
        help="Train, evaluate and look inside capsule networks.",
        help_format="plaintext",
        version=lambda: torchcaps.__version__,
        default_parameter=Parameter(negative=()),
        result_action="return_value",
    )
    for place, command in enumerate(_COMMANDS):
        app.command(_with_imports(command), sort_key=place)
    try:
        with messages_shown():
            app(arguments, exit_on_error=False, print_error=False)
            sys.stdout.flush()
    except CycloptsError as error:
        error.verbose = False
        tell(f"error: {error}")
        return 2
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        return 141  # As after SIGPIPE, which Windows lacks.
    except (TorchcapsError, OSError) as error:
        tell(f"error: {error}")
        return 1
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        tell("error: out of memory. Try a smaller --batch-size or --image-size.")
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        _flush_or_drop_output()
    return 0


def _open_closed_streams() -> None:
    """What was closed, as by `>&-`, takes nothing, and leaves its number to no other file."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode, encoding="utf-8"))  # noqa: SIM115


def _flush_or_drop_output() -> None:
    """What cannot be written, to a closed pipe or a full disk, would fail again as Python exits."""
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _with_imports(command: Callable[..., None]) -> Callable[..., None]:
    """The command with the flag `--import`."""

    @wraps(command)
    def run(*arguments: Any, imports: Sequence[str] = (), **flags: Any) -> None:
        for target in imports:
            import_plugin(target)
        command(*arguments, **flags)

    usual = inspect.signature(command)
    flag = inspect.Parameter(
        "imports", inspect.Parameter.KEYWORD_ONLY, default=(), annotation=_IMPORTS
    )
    run.__signature__ = usual.replace(parameters=[*usual.parameters.values(), flag])  # type: ignore[attr-defined]
    run.__annotations__ = command.__annotations__ | {"imports": _IMPORTS}
    return run


def _is_out_of_memory(error: Exception) -> bool:
    signs = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
