from types import SimpleNamespace

import pytest
import torch

from torchcaps.ops.precision import cpu_supports, has_fast_bfloat16


@pytest.mark.parametrize(
    ("name", "capability", "fast"),
    [("gfx906", (9, 0), False), ("gfx90a:xnack-", (9, 0), True), ("gfx1030", (10, 3), False)],
)
def test_amd_cards_are_known_by_their_architecture(monkeypatch, name, capability, fast):
    card = SimpleNamespace(gcnArchName=name)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    assert has_fast_bfloat16("cuda") == fast


def test_torch_may_drop_its_private_questions(monkeypatch):
    for feature in ("amx_tile", "avx512_bf16"):
        monkeypatch.delattr(torch.cpu, f"_is_{feature}_supported", raising=False)
    assert not cpu_supports("amx_tile") and not has_fast_bfloat16("cpu")
