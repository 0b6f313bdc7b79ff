import pytest
import torch
from support.kernels import TOLERANCE, assert_parity

from torchcaps.ops.dropout import dropout


def seeded(backend, p):
    def run(x):
        torch.manual_seed(5)
        return dropout(x, p, backend=backend)

    return run


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_one_seed_gives_one_mask_on_both_back_ends(each_build, dtype):
    x = torch.randn(7, 10_001).to(dtype).T
    assert_parity(seeded("cpu", 0.3), seeded("reference", 0.3), [x], TOLERANCE[dtype])


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_drops_independently_at_the_stated_rate_and_keeps_the_mean(p):
    first, second = (dropout(torch.ones(400_000), p) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    assert (first == 0).float().mean().item() == pytest.approx(p, abs=0.004)
    others = [second, *(first.roll(lag) for lag in (1, 2, 16, 128, 65536))]
    assert torch.corrcoef(torch.stack([first, *others]))[0, 1:].abs().max() < 0.008
