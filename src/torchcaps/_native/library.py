"""Loads the best build of the kernels that this processor runs."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch

# In the order of `instruction_level` in csrc/runtime.cpp.
INSTRUCTION_SETS = ("baseline", "avx2", "avx512", "avx512_bf16", "amx")


@dataclass
class Kernels:
    """The build in use, or the reason why there is none."""

    library: ctypes.CDLL | None = None
    instruction_set: str | None = None
    usable: tuple[str, ...] = ()
    missing: str | None = None


def _path(instruction_set: str) -> Path | None:
    name = f"libkernels-{instruction_set}.so"
    paths = [Path(__file__).with_name(name)]
    if not paths[0].exists():
        # An editable install keeps the builds apart from the sources.
        installs = metadata.distributions(name="torchcaps")
        paths = [Path(str(each.locate_file(f"torchcaps/_native/{name}"))) for each in installs]
    return next((path for path in paths if path.exists()), None)


def _open(instruction_set: str) -> ctypes.CDLL:
    library = ctypes.CDLL(str(_path(instruction_set)))
    # Symbols are looked up through torch's extension module, in the libtorch that it has loaded.
    libtorch = ctypes.CDLL(torch._C.__file__)
    library.use_threads(libtorch.torch_parallel_for, libtorch.torch_get_num_threads)
    return library


def _load() -> Kernels:
    if sys.platform == "win32":
        return Kernels(missing="the CPU kernels are for Linux and macOS; on Windows, WSL runs them")
    if _path("baseline") is None:
        return Kernels(
            missing="the CPU kernels were not built; reinstall torchcaps with GCC or Clang on PATH"
        )
    try:
        level = _open("baseline").instruction_level()
        usable = tuple(name for name in INSTRUCTION_SETS[: level + 1] if _path(name))
        return Kernels(_open(usable[-1]), usable[-1], usable)
    except (OSError, AttributeError) as error:
        return Kernels(missing=f"the CPU kernels did not load: {error}")


kernels = _load()


@contextmanager
def use_instruction_set(name: str, *, poison: bool = False) -> Iterator[None]:
    """For tests and benchmarks: runs another of `kernels.usable`, in every thread.

    With `poison`, the kernels' scratch memory is filled with NaN before each use.
    """
    if name not in kernels.usable:
        raise ValueError(f"instruction set: expected one of {kernels.usable}, received {name!r}")
    before = kernels.library, kernels.instruction_set
    library = kernels.library = _open(name)
    kernels.instruction_set = name
    library.poison(ctypes.c_int64(poison))
    try:
        yield
    finally:
        library.poison(ctypes.c_int64(False))
        kernels.library, kernels.instruction_set = before
