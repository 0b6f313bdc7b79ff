"""Random draws that depend only on the run's seed and on the place in the run.

Nothing random then has to be saved, and a resumed run draws what an uninterrupted one would.
"""

import hashlib
from contextlib import AbstractContextManager

import torch


def derived(seed: int, *place: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii((seed, *place)).encode()).digest()[:7])


def generator(seed: int, *place: object) -> torch.Generator:
    return torch.Generator().manual_seed(derived(seed, *place))


def seed_defaults(device: torch.device, seed: int, *place: object) -> None:
    """Seeds the default generators, from which initialisation and dropout draw."""
    value = derived(seed, *place)
    torch.default_generator.manual_seed(value)
    if device.type not in ("cpu", "meta"):
        torch.get_device_module(device).manual_seed(value)


def borrowed(device: torch.device) -> AbstractContextManager[None]:
    """A context after which the caller's random state is as it was."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)
