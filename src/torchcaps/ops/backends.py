"""The choice between an op's reference and its kernels."""

from typing import Literal

Backend = Literal["auto", "reference", "cpu", "triton"]
BACKENDS = ("auto", "reference", "cpu", "triton")


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend: expected one of {', '.join(BACKENDS)}, received {backend!r}")


def accepts(name: Backend, requested: Backend, objection: str | None) -> bool:
    """Whether back end `name` takes a call, given its objection to it, if it has one.

    Raises:
        RuntimeError: The back end was asked for by name and objects.
    """
    if objection is not None and requested == name:
        raise RuntimeError(f"the {name} back end cannot take this call: {objection}")
    return objection is None and requested in (name, "auto")
