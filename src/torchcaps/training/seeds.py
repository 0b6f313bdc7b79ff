"""Random draws that depend only on the run's seed and on the place in the run.

Nothing random then has to be saved, and a resumed run draws what an uninterrupted one would.
"""

import hashlib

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
