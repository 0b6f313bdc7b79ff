"""The commands, and how their failures reach the user."""

import os
import signal
import sys
from collections.abc import Callable, Sequence

from cyclopts import App, CycloptsError, Parameter

import torchcaps
from torchcaps.cli.evaluate import evaluate
from torchcaps.cli.export import export
from torchcaps.cli.info import info
from torchcaps.cli.predict import predict
from torchcaps.cli.report import report
from torchcaps.cli.terminal import messages_shown, tell
from torchcaps.cli.train import train
from torchcaps.errors import TorchcapsError

_COMMANDS: Sequence[Callable[..., None]] = (train, evaluate, predict, report, export, info)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status.

    Args:
        arguments: By default those of the process.
    """
    app = App(
        name="torchcaps",
        help="Train, evaluate and look inside capsule networks.",
        help_format="plaintext",
        version=lambda: torchcaps.__version__,
        default_parameter=Parameter(negative=()),
        result_action="return_value",
    )
    for place, command in enumerate(_COMMANDS):
        app.command(command, sort_key=place)
    try:
        with messages_shown():
            app(arguments, exit_on_error=False, print_error=False)
            sys.stdout.flush()
    except CycloptsError as error:
        error.verbose = False
        tell(f"error: {error}")
        return 2
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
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
    return 0


def _is_out_of_memory(error: Exception) -> bool:
    signs = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
