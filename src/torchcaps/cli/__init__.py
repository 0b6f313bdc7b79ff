"""The command line. A command is one file, and imports torch only when it runs."""

from torchcaps.cli.app import main

__all__ = ["main"]
